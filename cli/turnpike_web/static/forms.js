// Sends forms without leaving the page, so that a refusal loses nothing that was typed.
//
//   data-once    The form carries an `attempt`, by which the server knows a repeat.
//   data-draft   Its prompt is kept for this tab until the form is accepted, and is then emptied.

import { refresh, scrollToEnd } from "./live.js";

const PATIENCE_MS = 60_000;
const NO_ANSWER = "No answer came, so this may or may not have been done. It is safe to try again.";

const dialog = document.getElementById("confirm");
const attempts = new WeakMap();

export async function send(form, button) {
  if (form.ariaBusy) return;
  const problem = form.querySelector(".problem");
  const prompt = form.hasAttribute("data-draft") ? form.elements.prompt : null;
  const sent = prompt?.value;
  form.ariaBusy = "true";
  problem.textContent = "";
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch(form.action, { method: "POST", signal, ...requestOf(form, button) });
    const answer = await response.json();
    if (!response.ok) return void (problem.textContent = answer.message);
    attempts.delete(form);
    if (form.id === "sign-in") return location.reload();
    if (prompt && prompt.value === sent) {
      prompt.value = "";
      keepDraft(form);
    }
    if (answer.location) return location.assign(answer.location);
    if (prompt) scrollToEnd();
    dialog.close();
    await refresh();
  } catch {
    problem.textContent = NO_ANSWER;
  } finally {
    form.ariaBusy = null;
  }
}

export function keepDraft(form) {
  if (form.elements.prompt.value) sessionStorage.setItem(form.action, form.elements.prompt.value);
  else sessionStorage.removeItem(form.action);
}

export function restoreDraft() {
  const form = document.querySelector("[data-draft]");
  if (form) form.elements.prompt.value ||= sessionStorage.getItem(form.action) ?? "";
}

// Opens the dialog for a button's action. It takes a copy, so an update of the page cannot change what is confirmed.
export function confirm(button) {
  const { action, title, text, label, name, value, danger } = button.dataset;
  const [go, field] = ["confirm-go", "confirm-field"].map((id) => document.getElementById(id));
  dialog.querySelector("form").action = action;
  dialog.querySelector(".problem").textContent = "";
  document.getElementById("confirm-title").textContent = title;
  document.getElementById("confirm-text").textContent = text;
  go.textContent = button.textContent;
  go.className = danger === undefined ? "primary" : "danger";
  field.hidden = !name;
  field.firstElementChild.textContent = label ?? "";
  Object.assign(field.control, { name: name ?? "", value: value ?? "", disabled: !name });
  dialog.showModal(); // The focus goes to the field, or else to Cancel.
  if (name) field.control.select();
}

function requestOf(form, button) {
  if (form.id === "sign-in") {
    return { headers: { Authorization: `Bearer ${encodeURIComponent(form.elements.token.value.trim())}` } };
  }
  const body = new URLSearchParams(new FormData(form));
  if (form.hasAttribute("data-once")) body.set("attempt", attemptOf(form, body.toString()));
  if (button?.name) body.set(button.name, button.value);
  return { body };
}

function attemptOf(form, content) {
  if (attempts.get(form)?.content !== content) {
    const bytes = [...crypto.getRandomValues(new Uint8Array(16))];
    attempts.set(form, { content, id: bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("") });
  }
  return attempts.get(form).id;
}
