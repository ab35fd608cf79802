// What the user does. The listeners are on the document, since updates replace its elements.

import { confirm, keepDraft, restoreDraft, send } from "./forms.js";
import { expand, start } from "./live.js";

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  send(event.target, event.submitter);
});

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-action], [data-expands], #confirm-cancel");
  if (target?.id === "confirm-cancel") {
    target.closest("dialog").close();
  } else if (target?.dataset.action) {
    confirm(target);
  } else if (target && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    expand(target);
  }
});

document.addEventListener("keydown", (event) => {
  const form = event.target.form;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && form?.querySelector("[data-default]")) {
    event.preventDefault();
    form.requestSubmit(form.querySelector("[data-default]"));
  } else if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    const field = document.querySelector("[type=search], #prompt");
    if (field) event.preventDefault();
    field?.focus();
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.name === "prompt") keepDraft(target.form);
  if (target.name === "words") target.closest("fieldset").querySelector('[type=radio][value=""]')?.click();
});

// A form with a <select data-switch> has only the <fieldset data-case> of the chosen value.
function switchCases() {
  const chosen = document.querySelector("[data-switch]")?.value;
  for (const fields of document.querySelectorAll("[data-case]")) fields.disabled = fields.dataset.case !== chosen;
}

document.addEventListener("change", switchCases);
addEventListener("pageshow", switchCases);
restoreDraft();
start();
