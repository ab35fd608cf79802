// The handler's extension of pi. The driver uses the names that begin with `turnpike`.
const { readFileSync } = require("node:fs");

const isTag = (block) => "turnpikeSteerId" in block;

module.exports = (pi) => {
  pi.registerFlag("turnpike-iii-context", { type: "string", description: "A file that teaches the iii bus" });

  pi.on("before_agent_start", (event, ctx) => {
    // `--append-system-prompt` would displace the operator's own APPEND_SYSTEM.md.
    const file = pi.getFlag("turnpike-iii-context");
    if (file) event.systemPromptOptions.sections.iii = readFileSync(file, "utf8");
    // pi passes over a name in `--tools` that it does not know, so the handler is told which ones it does.
    ctx.ui.setStatus("turnpike-tools", pi.getAllTools().map((tool) => tool.name).join(","));
  });

  // pi looks idle while other extensions' hooks work on a message that a command has sent. This hook runs first.
  pi.on("input", (event, ctx) => {
    if (event.source === "extension") ctx.ui.setStatus("turnpike-input", "");
  });

  // A steering message's last block has its id, which the session file is to have and the model is not.
  pi.on("message_start", ({ message }) => {
    const tag = message.role === "user" && Array.isArray(message.content) && message.content.find(isTag);
    if (!tag) return;
    message.content = message.content.filter((block) => block !== tag);
    message.turnpikeSteerId = tag.turnpikeSteerId;
  });

  // Every call of one model response now has its result in the session file, and the next request has not been made.
  pi.on("turn_end", async (event, ctx) => {
    const ask = (title) => ctx.ui.confirm(title, "", { signal: ctx.signal }); // Without it, an abort would wait.
    if (event.toolResults.length > 0) {
      if (await ask("turnpike-leave-off")) ctx.abort();
    } else if (ctx.hasPendingMessages()) {
      await ask("turnpike-queued"); // The handler may empty the queue before it answers.
    }
  });

  // A request between turns would be paid for and belong to no turn.
  pi.on("cache_warming_decision", (_event, ctx) => (ctx.isIdle() ? { action: "stop" } : undefined));

  pi.registerCommand("turnpike-reload", {
    description: "Read context files, skills and settings again",
    handler: (_args, ctx) => ctx.reload(),
  });
};
