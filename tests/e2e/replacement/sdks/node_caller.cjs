// Run with the Node SDK on NODE_PATH: binds a feed, runs a turn, makes a bad call, and prints what it saw.
const { registerWorker } = require("iii-sdk");

const [url, agent, session_id] = process.argv.slice(2);
const iii = registerWorker(url, { otel: { enabled: false }, enableMetricsReporting: false });
const frames = [];
const closed = new Promise((resolve) => {
  iii.registerFunction(`test::${session_id}`, async (frame) => void (frames.push(frame) === 3 && resolve()));
});
iii.registerTrigger({ type: `${agent}::agent-event`, function_id: `test::${session_id}`, config: { session_id } });

const call = (verb, fields) =>
  iii.trigger({ function_id: `${agent}::${verb}`, payload: { session_id, ...fields }, timeoutMs: 600_000 });

async function main() {
  const reply = await call("run", { prompt: "Grüße 🛣" });
  await closed;
  const error = await call("run", { prompt: 7 }).catch((refusal) => refusal.message);
  console.log(JSON.stringify({ reply, status: await call("status"), frames, error }));
  await iii.shutdown();
}

main();
