// One product's card: buying and restocking, with their messages beside their buttons.

import { call, explain, isUnknown, startSale } from "./api.js";
import { find, fromTemplate, pause, say, whileBusy } from "./dom.js";

function tell(status, text, tone) {
  say(status, text, tone);
  status.scrollIntoView({ block: "nearest" });
}

// Every try of one purchase bears the same key, so the shop places its order at most once.
async function buy(id, buyer, status) {
  const headers = { "idempotency-key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const send = () => call("POST", `/products/${id}/buy`, { body: { buyer }, headers });
  tell(status, "Placing your order…");
  let result = await send();
  if (isUnknown(result)) {
    tell(status, `The outcome is unknown: ${result.reason}. Finding out; you will not get two.`, "unsure");
    // "Busy" and "unavailable" speak only for the try that they answer, not for the first.
    do {
      await pause(1000);
      result = await send();
    } while (isUnknown(result) || result.status === 409 || result.status === 503);
  }
  if (result.answer) tell(status, `Order ${result.answer.order} is placed for ${buyer}.`, "good");
  else tell(status, `Nothing was ordered: ${result.reason}.`, "bad");
}

async function restock(id, stock, status) {
  tell(status, "Restocking…");
  const result = await startSale(id, stock);
  if (result.answer) tell(status, `A new sale of ${stock} has begun.`, "good");
  else tell(status, explain("Not restocked", result), "bad");
}

export function newCard(id, afterChange) {
  const card = fromTemplate("product").firstElementChild;
  const [status, form, buyer] = [find(".status", card), find("form", card), find("#buyer")];
  card.dataset.id = id;
  find(".buy", card).onclick = ({ target, detail }) => {
    // The first purchase may be over before the second click of a double click.
    if (detail > 1 || !buyer.reportValidity()) return;
    whileBusy(target, () => buy(id, buyer.value, status).then(afterChange));
  };
  find(".restock", card).onclick = ({ detail }) => detail < 2;
  form.onsubmit = (event) => {
    event.preventDefault();
    whileBusy(find("button", form), () => restock(id, +form.stock.value, status).then(afterChange));
  };
  return card;
}

export function showProduct(card, { name, stock, sold }) {
  say(find("h3", card), name);
  say(find(".stock", card), String(stock));
  say(find(".sold", card), stock > 0 ? `${sold} sold` : `Sold out, ${sold} sold`);
  find(".buy", card).ariaLabel = `Buy: ${name}`;
  find(".restock", card).ariaLabel = `Restock: ${name}`;
  find(".buy", card).classList.toggle("primary", stock > 0);
}
