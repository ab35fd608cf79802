// Makes a part of the page like the same part of a newer one, and keeps every node that it can, so that focus,
// selection, open sections and half-typed text survive. Children are matched by id, or else by their order.
//
//   data-own      The element is the user's or a script's, and is left alone.
//   data-adds     The newer element has only the children that are new or have changed.
//   data-lingers  A child that has gone stays in its place, disabled, so that no other button moves under the pointer.

const USERS_ATTRIBUTES = new Set(["open", "aria-busy"]);

export function merge(old, newer) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== newer.data) old.data = newer.data;
  } else if (!(old.hasAttribute("data-own") && newer.hasAttribute("data-own"))) {
    mergeAttributes(old, newer);
    if (newer.hasAttribute("data-lingers")) retireMissing(old, newer);
    if (newer.matches("[data-adds], [data-lingers]")) addChildren(old, newer);
    else replaceChildren(old, newer);
  }
}

function mergeAttributes(old, newer) {
  for (const name of new Set([...old.getAttributeNames(), ...newer.getAttributeNames()])) {
    const value = newer.getAttribute(name);
    if (USERS_ATTRIBUTES.has(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function byId(parent) {
  return new Map([...parent.children].filter((child) => child.id).map((child) => [child.id, child]));
}

function retireMissing(old, newer) {
  const present = byId(newer);
  for (const child of old.children) {
    if (present.has(child.id)) continue;
    child.classList.add("gone");
    for (const control of child.querySelectorAll("button, input")) control.disabled = true;
  }
}

function addChildren(old, newer) {
  for (const child of [...newer.children]) {
    const twin = document.getElementById(child.id);
    if (twin?.parentNode === old) merge(twin, child);
    else old.append(child);
  }
}

function replaceChildren(old, newer) {
  const twins = byId(old);
  const wanted = byId(newer);
  for (const [id, child] of twins) {
    if (wanted.get(id)?.nodeName !== child.nodeName) {
      child.remove();
      twins.delete(id);
    }
  }
  let next = old.firstChild;
  for (const child of [...newer.childNodes]) {
    let twin = twins.get(child.id);
    // Moving an element would take the focus from it, so what has no id makes way.
    while (twin && !next.id) next = removed(next);
    if (!child.id && !next?.id && next?.nodeName === child.nodeName) twin = next;
    if (twin) merge(twin, child);
    if (twin && twin === next) next = next.nextSibling;
    else old.insertBefore(twin ?? child, next);
  }
  while (next) next = removed(next);
}

function removed(node) {
  const following = node.nextSibling;
  node.remove();
  return following;
}
