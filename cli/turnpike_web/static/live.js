// Keeps the page up to date. <main> says how soon to ask again (data-every) and at which address (data-next). Both
// change only together with the content that came with them, so a lost answer is simply asked for again.

import { merge } from "./merge.js";

const PATIENCE_MS = 130_000; // The server gives up after two minutes, and says why.
const SLOW_MS = 10_000;
const RETRY_MS = 1000;
const HIDDEN_MS = 15_000;
const NEAR_PX = 120;
const FORMATS = {
  time: new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" }),
  date: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" }),
};

const main = document.getElementById("main");
const connection = document.getElementById("connection");
let timer;
let asking;

export function start() {
  inLocalTime(document);
  if (follows()) scrollToEnd();
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  addEventListener("online", refresh);
  addEventListener("pageshow", (event) => event.persisted && refresh());
  schedule(Number(main.dataset.every));
}

// A request that is under way is given up, since its answer may be older than what the user has just done.
export async function refresh() {
  if (!main.dataset.every) return;
  clearTimeout(timer);
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const slow = setTimeout(() => signal.aborted || say("The server is slow to answer. Still waiting…"), SLOW_MS);
  let wait = RETRY_MS;
  try {
    const { status, page } = await load(main.dataset.next ?? location.href, signal);
    if (status === 401) {
      say("You are signed out. Reload the page to sign in.");
    } else if (status >= 500) {
      say(`${reasonIn(page)} Trying again…`);
    } else {
      show(page);
      say("");
      wait = Number(main.dataset.every);
    }
  } catch {
    if (signal.aborted) return;
    say("The connection is lost. Trying again…");
  } finally {
    clearTimeout(slow);
  }
  schedule(wait);
}

// Puts the earlier turns or steps that a link leads to in its place.
export async function expand(link) {
  if (link.ariaBusy) return;
  link.ariaBusy = "true";
  try {
    const { status, page } = await load(link.href);
    const earlier = page.getElementById(link.dataset.expands);
    if (status !== 200 || !earlier) return location.assign(link.href);
    const after = link.parentElement.nextElementSibling;
    const top = after?.getBoundingClientRect().top;
    const added = [...earlier.children];
    link.parentElement.replaceWith(...added);
    if (after) scrollBy(0, after.getBoundingClientRect().top - top);
    added.at(-1)?.querySelector("a, summary")?.focus({ preventScroll: true });
  } catch {
    say("The connection is lost. Try that again.");
  } finally {
    link.ariaBusy = null;
  }
}

export function scrollToEnd() {
  scrollTo(0, document.documentElement.scrollHeight);
}

async function load(address, signal) {
  const late = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(address, { signal: signal ? AbortSignal.any([signal, late]) : late });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  signal?.throwIfAborted();
  inLocalTime(page);
  return { status: response.status, page };
}

function show(page) {
  const wasAtEnd = innerHeight + scrollY >= document.documentElement.scrollHeight - NEAR_PX;
  const height = main.offsetHeight;
  const focused = document.activeElement;
  merge(main, page.getElementById("main"));
  merge(document.getElementById("nav"), page.getElementById("nav"));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // Its row may have moved.
  document.title = page.title;
  if (wasAtEnd && follows() && main.offsetHeight !== height) scrollToEnd();
}

function follows() {
  return main.classList.contains("follows");
}

function schedule(wait) {
  if (main.dataset.every) timer = setTimeout(refresh, document.hidden ? Math.max(wait, HIDDEN_MS) : wait);
}

function say(text) {
  if (connection.textContent !== text) connection.textContent = text;
}

function reasonIn(page) {
  return page.getElementById("failure")?.textContent ?? "The server has failed.";
}

function inLocalTime(page) {
  for (const time of page.querySelectorAll("time[data-show]")) {
    time.textContent = FORMATS[time.dataset.show].format(new Date(time.dateTime));
  }
}
