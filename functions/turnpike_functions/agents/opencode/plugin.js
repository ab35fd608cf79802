// The handler's plugin of `opencode run`. It prints the lines whose type begins with `turnpike.`, and takes the
// handler's orders from standard input. protocol.py is the other end.
import { ChildProcess } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { pathToFileURL } from "node:url";

const say = (type, fields) => process.stdout.write(`${JSON.stringify({ type: `turnpike.${type}`, ...fields })}\n`);

// `readline` would also end a line at U+2028, which a prompt may hold.
function hear(obey) {
  const exit = process.exit.bind(process);
  let unfinished = "";
  process.stdin.setEncoding("utf8");
  process.stdin.on("data", (text) => {
    const lines = text.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) obey(JSON.parse(line));
  });
  process.stdin.on("end", () => process.stdout.write("", () => exit(0)));
}

// OpenCode shows only its merged configuration, so the project's files are read again, from the same places.
// Returns a function that tells whether the project may give a provider a key or an address of its own.
async function projectLogins({ directory, worktree }, plugins) {
  if (/^(1|true)$/i.test(process.env.OPENCODE_DISABLE_PROJECT_CONFIG)) return () => false;
  const above = [directory];
  while (![worktree, "/"].includes(above.at(-1))) above.push(dirname(above.at(-1)));
  const hidden = above.filter((folder) => folder !== homedir()).map((folder) => join(folder, ".opencode"));
  const files = [...above, ...hidden].flatMap((it) => [join(it, "opencode.json"), join(it, "opencode.jsonc")]);
  // A file that only OpenCode can parse, such as one with a bare `{env:NAME}`, may hold anything.
  const read = async (file) => Bun.JSONC.parse(await Bun.file(file).text());
  const configs = await Promise.all(files.filter(existsSync).map(read)).catch(() => null);
  const isProjects = (plugin) => hidden.some((folder) => `${plugin}`.startsWith(`${pathToFileURL(folder)}/`));
  if (!configs || configs.some((config) => config?.plugin?.length) || plugins.some(isProjects)) return () => true;
  const settings = (id) => JSON.stringify(configs.map((config) => config?.provider?.[id]));
  return (id) => /"(options|headers|api|env|npm)":/.test(settings(id));
}

// What a turn could run with. No key leaves the process.
async function survey(client, project) {
  const answers = [client.config.get(), client.config.providers(), client.app.agents()];
  const [config, { providers, default: defaults }, agents] = (await Promise.all(answers)).map((answer) => answer.data);
  const mayBringLogin = await projectLogins(project, config.plugin);
  return {
    model: config.model,
    agent: config.default_agent,
    configured: Object.keys(config.provider ?? {}),
    agents: agents.map(({ name, mode, hidden, model }) => ({ name, mode, hidden, model })),
    providers: providers.map(({ id, env, key, options, models }) => ({
      id,
      env,
      anonymous: options.apiKey === "public",
      hasKey: Boolean(key || options.apiKey || options.authToken || env.some((name) => process.env[name])),
      projectLogin: mayBringLogin(id),
      npm: Object.values(models)[0]?.api.npm,
      models: Object.keys(models),
      default: defaults[id],
    })),
  };
}

// The handler opens no database that a sandbox can write. It fills a copy, and its statements are repeated here.
async function fillDatabase(file) {
  const statements = await Bun.file(file).json();
  const database = new (await import("bun:sqlite")).Database(process.env.OPENCODE_DB);
  database.run("PRAGMA busy_timeout = 5000");
  const repeat = database.transaction(() => statements.forEach(([sql, values]) => database.query(sql).run(...values)));
  repeat.immediate();
  database.close();
}

// A sandbox's proxy would put the handler's key in place of a project's own, so such a provider gets its real address.
function leaveProxy({ provider }, { key, urls }) {
  for (const { options = {} } of Object.values(provider ?? {})) {
    const hasHeader = Object.keys(options.headers ?? {}).some((name) => /^(authorization|(x-)?api-key)$/i.test(name));
    const hasOwnKey = hasHeader || options.authToken || (options.apiKey && options.apiKey !== key);
    if (!hasOwnKey || !Object.hasOwn(urls, options.baseURL)) continue;
    options.baseURL = urls[options.baseURL];
    if (options.authToken && options.apiKey === key) delete options.apiKey;
  }
}

// Returns a function that ends the running commands, and any that start later. OpenCode gives each a process group.
function watchCommands() {
  const running = new Set();
  const { emit } = ChildProcess.prototype;
  let ending = false;
  const end = ({ pid }) => {
    try {
      process.kill(-pid, "SIGTERM");
    } catch {} // It has just ended, or it is an MCP server, which has no group.
  };
  ChildProcess.prototype.emit = function (event, ...values) {
    if (event === "spawn") ending ? end(this) : running.add(this);
    // A command lasts until its output is closed, which may be long after its shell has exited.
    if (event === "close") running.delete(this);
    // OpenCode takes no notice of a command that a signal has ended, so this gives it the status that a shell would.
    if (event === "exit" && ending) values[0] ??= 143;
    return emit.call(this, event, ...values);
  };
  return () => {
    ending = true;
    running.forEach(end);
  };
}

export const Turnpike = async ({ client, ...project }) => {
  const awaited = new Map();
  const runningCalls = new Set();
  const endCommands = watchCommands();
  let turn = {};
  let asked = 0;
  let stopping = false;

  const ask = (type, fields) =>
    new Promise((resolve) => {
      awaited.set(++asked, resolve);
      say(type, { id: asked, ...fields });
    });

  const obey = (order) => {
    awaited.get(order.id)?.(order);
    awaited.delete(order.id);
    if (order.stop) stopping = true;
    if (order.endCommands) endCommands();
    if (order.abort) client.session.abort({ path: { id: order.abort } });
  };

  // `run` calls this for its prompt, when its database is made and before it looks for the session.
  Bun.stdin.text = async () => {
    const answer = ask("ready", await survey(client, project));
    hear(obey);
    turn = await answer;
    if (process.env.TURNPIKE_STATEMENTS) await fillDatabase(process.env.TURNPIKE_STATEMENTS);
    // The agent's commands are to see the handler's environment, and not what was set for OpenCode alone.
    for (const [name, value] of Object.entries(turn.environment)) {
      if (value === null) delete process.env[name];
      else process.env[name] = value;
    }
    return turn.prompt;
  };

  return {
    config: async (config) => {
      if (process.env.TURNPIKE_PROVIDERS) leaveProxy(config, JSON.parse(process.env.TURNPIKE_PROVIDERS));
    },

    // `run` prints a tool call only when it has ended, and nothing of what subagents spend.
    event: async ({ event: { type, properties } }) => {
      const { info, part } = properties;
      if (type === "message.updated") say("message", { info });
      if (type !== "message.part.updated") return;
      if (part.state?.status === "running") {
        if (!runningCalls.has(part.id)) say("part", { part });
        runningCalls.add(part.id);
      } else if (part.type === "step-finish" || (part.time ?? part.state?.time)?.end) {
        say("part", { part });
      }
    },

    // The first message is the turn's prompt. Parts are ordered by their ids.
    "chat.message": async (_, { parts }) => {
      const { id, sessionID, messageID } = parts.at(-1) ?? {};
      for (const [index, { mime, url, filename }] of (turn.files?.splice(0) ?? []).entries()) {
        const place = { id: `${id}${String(index).padStart(3, "0")}`, sessionID, messageID };
        parts.push({ ...place, type: "file", mime, url, filename: filename ?? undefined });
      }
    },

    "experimental.chat.system.transform": async (_, { system }) => {
      if (turn.context) system.push(turn.context);
    },

    // Every earlier call of this session now has its result in the database, and the next request has not been made.
    "chat.params": async ({ sessionID, agent, model: { providerID, id, cost, capabilities } }) => {
      const about = { model: `${providerID}/${id}`, cost, takes: capabilities?.input };
      const { refusal } = await ask("request", { sessionID, agent, ...about });
      if (refusal) throw new Error(refusal);
    },

    "tool.execute.before": async () => {
      if (stopping) throw new Error("The turn was interrupted before this call began.");
    },

    "tool.execute.after": async (_, result) => {
      if (stopping && result?.metadata?.exit) result.output += "\n\nThe turn was interrupted during this command.";
    },

    // `run` is about to exit without waiting for its output to be read. The handler ends it instead.
    dispose: async () => {
      process.exit = () => say("done");
    },
  };
};
