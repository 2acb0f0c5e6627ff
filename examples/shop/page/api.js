// Calls the shop, and puts its refusals in a visitor's words.

const STORE_DOWN = "the shop cannot reach its lock store";
const REASONS = {
  sold_out: "it is sold out",
  no_such_product: "it is no longer on the shelf",
  stale_fence: "someone else changed the stock meanwhile",
  lock_busy: "others had it locked for too long",
  lock_overloaded: "the shop is too busy",
  lock_unavailable: STORE_DOWN,
  lock_shutting_down: "the shop is closing",
  lock_lost: "the shop lost its lock",
  unavailable: STORE_DOWN,
  rush_running: "another rush is running",
  invalid: "a field is empty or out of range",
};

// Gives `{ answer }`, or `{ reason, status }` with a status of 0 if nothing came back.
export async function call(method, path, { body, headers, patience = 60_000 } = {}) {
  try {
    const response = await fetch(path, {
      method,
      headers: { "content-type": "application/json", ...headers },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(patience),
    });
    const isJson = response.headers.get("content-type")?.includes("json");
    const answer = isJson ? await response.json() : {};
    if (response.ok) return { answer };
    return { reason: REASONS[answer.code] ?? "the shop could not do it", status: response.status };
  } catch {
    return { reason: "the shop did not answer", status: 0 };
  }
}

// Whether the shop may have done what was asked, though it did not say so.
export const isUnknown = ({ status }) => status === 0 || (status >= 500 && status !== 503);

export const startSale = (id, stock, name) => call("PUT", `/products/${id}`, { body: { stock, name } });

export function explain(what, result) {
  return isUnknown(result)
    ? `The outcome is unknown: ${result.reason}. The shelf will show it.`
    : `${what}: ${result.reason}.`;
}
