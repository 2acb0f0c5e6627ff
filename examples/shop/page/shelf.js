// The real shop: live stock, buying and the latest orders.

import { call, find, fromTemplate, row, say } from "./dom.js";

const OPENING_STOCK = 10;
const NAMES = { 1: "Front-row ticket", 2: "Signed vinyl", 3: "Tour poster" };
const cards = new Map();
let shownOrders;

const restock = (id) => call("PUT", `/products/${id}`, { stock: OPENING_STOCK });

async function act(action) {
  try {
    say(find("#shelf-status"), await action(), "good");
  } catch (error) {
    say(find("#shelf-status"), `That did not go through: ${error.message}.`, "bad");
  }
  await refresh();
}

function newCard(id) {
  const name = NAMES[id] ?? `Product ${id}`;
  const card = fromTemplate("product").firstElementChild;
  card.dataset.id = id;
  find("h3", card).textContent = name;
  find(".buy", card).ariaLabel = `Buy: ${name}`;
  find(".restock", card).ariaLabel = `Restock: ${name}`;
  find(".buy", card).onclick = () => act(async () => {
    const buyer = find("#buyer").value;
    const { order } = await call("POST", `/products/${id}/buy`, { buyer });
    return `Order ${order}: ${name} for ${buyer}.`;
  });
  find(".restock", card).onclick = () => act(async () => {
    await restock(id);
    return `${name}: a new sale of ${OPENING_STOCK}.`;
  });
  return card;
}

// Cards are updated in place, so that the keyboard's focus stays where it is.
function showProduct({ id, stock, sold }) {
  if (!cards.has(id)) cards.set(id, find("#products").appendChild(newCard(id)));
  const card = cards.get(id);
  say(find(".stock", card), String(stock));
  say(find(".sold", card), stock > 0 ? `${sold} sold` : `Sold out, ${sold} sold`);
  find(".buy", card).ariaDisabled = stock === 0;
}

function showOrders(orders) {
  if (shownOrders === JSON.stringify(orders)) return;
  shownOrders = JSON.stringify(orders);
  const rows = orders.map(({ id, buyer, instance }) => row(id, buyer, instance));
  find("#orders").replaceChildren(...(rows.length ? rows : [row("–", "None yet", "–")]));
}

async function refresh() {
  try {
    const { instance, store, locked, products, orders } = await call("GET", "/page/overview");
    const locks = locked ? `locks in ${store}` : "no locks";
    say(find("#connection"), `${instance} · ${locks}`, locked ? "good" : "bad");
    products.forEach(showProduct);
    showOrders(orders);
    return products;
  } catch {
    say(find("#connection"), "The shop does not answer", "bad");
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, 1000);
}

// A new shop has nothing to sell, so its first visitor stocks the shelf.
if ((await refresh())?.length === 0) {
  await act(() => Promise.all(Object.keys(NAMES).map(restock)).then(() => ""));
}
keepFresh();
