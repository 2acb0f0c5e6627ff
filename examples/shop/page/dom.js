// What both halves of the page use. Text only ever enters the page as text nodes.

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

// Returns the answer's JSON, or throws the reason for a refusal.
export async function call(method, path, body) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("the shop does not answer");
  });
  if (response.ok) return response.json();
  const isProblem = response.headers.get("content-type") === "application/problem+json";
  throw new Error(isProblem ? (await response.json()).detail : await response.text());
}
