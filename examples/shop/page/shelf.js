// The real shop: its health, its products and the latest orders, kept fresh.

import { call, explain, startSale } from "./api.js";
import { find, pause, row, say, whileBusy } from "./dom.js";
import { newCard, showProduct } from "./product.js";

const OPENING = [[1, "Front-row ticket"], [2, "Signed vinyl"], [3, "Tour poster"]];
const PAGE = 12;
const cards = new Map();
let limit = PAGE;
let shop; // The latest overview, or nothing while the shop does not answer.
let isStoreUp;
let shownOrders;
let asked = 0;

function showHealth() {
  const chip = find("#connection");
  if (!shop) return say(chip, "The shop does not answer", "bad");
  const { instance, store, locking } = shop;
  if (locking === "unlocked") say(chip, `${instance} · no locks`, "bad");
  else if (isStoreUp === false) say(chip, `The lock store (${store}) is down: nothing can be sold`, "bad");
  else say(chip, `${instance} · ${locking === "batched" ? "batches" : "locks"} in ${store}`, isStoreUp ? "good" : "");
}

// Cards are updated in place, so that the keyboard's focus stays where it is.
function showShelf({ products, total }) {
  const list = find("#products");
  for (const [id, card] of cards) {
    if (products.every((product) => product.id !== id) && cards.delete(id)) card.remove();
  }
  products.forEach((product, place) => {
    if (!cards.has(product.id)) {
      cards.set(product.id, list.insertBefore(newCard(product.id, refresh), list.children[place] ?? null));
    }
    showProduct(cards.get(product.id), product);
  });
  find("#empty").hidden = total > 0;
  find("#more").hidden = total <= products.length;
  say(find("#more"), `Show more (${products.length} of ${total} shown)`);
}

function showOrders({ orders }) {
  if (shownOrders === JSON.stringify(orders)) return;
  shownOrders = JSON.stringify(orders);
  const rows = orders.map(({ id, buyer, bought, instance }) => row(id, buyer, bought ?? "–", instance));
  find("#orders").replaceChildren(...(rows.length ? rows : [row("–", "None yet", "–", "–")]));
}

async function refresh() {
  const number = ++asked;
  const { answer } = await call("GET", `/page/overview?limit=${limit}`, { patience: 5000 });
  if (number !== asked) return; // A later answer will be truer.
  shop = answer;
  showHealth();
  if (shop) [showShelf, showOrders].forEach((show) => show(shop));
}

async function checkStore() {
  const { answer, status } = await call("GET", "/health", { patience: 5000 });
  if (status === 0) return;
  isStoreUp = Boolean(answer);
  if (shop) showHealth();
}

// A new shop has nothing to sell, so a visitor stocks it, as soon as its store allows.
let unstocked = [];
async function stockEmptyShelf() {
  if (shop?.total === 0) unstocked = [...OPENING];
  if (!unstocked.length) return;
  for (; unstocked.length; unstocked.shift()) {
    // Someone else may have started its sale since the shelf was empty.
    const [id, name] = unstocked[0];
    const found = await call("GET", `/products/${id}`);
    if (!(found.status === 404 ? await startSale(id, 10, name) : found).answer) break;
  }
  await refresh();
}

async function keep(doing) {
  for (;; await pause(1000)) if (!document.hidden) await doing();
}

find("#more").onclick = () => {
  limit += PAGE;
  refresh();
};

find("#add").onsubmit = (event) => {
  event.preventDefault();
  const [form, status] = [event.target, find("#add .status")];
  const name = form.product.value;
  whileBusy(find("button", form), async () => {
    say(status, "Adding…");
    // The time is an id that no other visitor picks, and that sorts last.
    const result = await startSale(Date.now(), +form.stock.value, name);
    if (!result.answer) return say(status, explain("Not added", result), "bad");
    say(status, `${name} is on sale.`, "good");
    form.product.value = "";
    limit = Math.max(limit, (shop?.total ?? 0) + 1);
    await refresh();
  });
};

keep(checkStore);
await refresh();
keep(stockEmptyShelf);
keep(refresh);
