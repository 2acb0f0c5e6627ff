// What every part of the page uses. Text only ever enters the page as text nodes.

export const find = (selector, root = document) => root.querySelector(selector);

export const fromTemplate = (id) => find(`template#${id}`).content.cloneNode(true);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

// Leaves equal text alone, so that a screen reader does not repeat it.
export function say(node, text, tone = "") {
  if (node.textContent !== text) node.textContent = text;
  node.dataset.tone = tone;
}

// Runs one action at a time for a button, which shows that it is busy but keeps the focus.
export async function whileBusy(button, action) {
  if (button.ariaBusy === "true") return;
  button.ariaBusy = true;
  await action().finally(() => (button.ariaBusy = false));
}

export const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
