// The extension that puts each of pi's tool calls to the handler. gate.py uses the names that begin with `turnpike-`.
const ALLOW = "allow";
const DENY = "deny:";

// A copy that throws when it is changed. pi blocks a call whose hook throws, where a frozen object might stay silent.
function sealed(value) {
  if (typeof value !== "object" || value === null) return value;
  const copy = Array.isArray(value) ? [] : {};
  for (const [key, member] of Object.entries(value)) {
    const kept = sealed(member);
    const set = (changed) => {
      if (changed !== kept) throw new Error("denied: an extension changed the call after the approval gate allowed it");
    };
    Object.defineProperty(copy, key, { enumerable: true, get: () => kept, set });
  }
  return Object.freeze(copy);
}

module.exports = (pi) => {
  // pi goes on without an extension that fails to reload, so the handler sends no prompt until it has heard this.
  pi.on("session_start", (_event, ctx) => ctx.ui.setStatus("turnpike-gate", "loaded"));

  // This hook runs first. `event.input` is the very object that the tool will get, so later hooks are given a copy.
  pi.on("tool_call", async (event, ctx) => {
    const call = JSON.stringify({ id: event.toolCallId, args: event.input });
    event.input = sealed(event.input);
    const verdict = await ctx.ui.input("turnpike-gate", call, { signal: ctx.signal });
    if (verdict === ALLOW) return undefined;
    const reason = verdict?.startsWith(DENY) ? verdict.slice(DENY.length) : "denied: the approval gate gave no answer";
    return { block: true, reason };
  });
};
