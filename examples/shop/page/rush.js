// Asks the server for a rush, and draws its three reports side by side.

import { call } from "./api.js";
import { element, find, fromTemplate, row, say, whileBusy } from "./dom.js";

// Each outcome in a table's cell, and in a sentence.
const OUTCOMES = {
  bought: ["Bought"],
  sold_out: ["Sold out", "heard “sold out”"],
  gave_up: ["Waited too long", "were refused because the queue for the lock outlasted their wait"],
  refused: ["Refused", "were refused because the shop could not take or keep the lock"],
  unknown: ["Unknown", "do not know whether they bought"],
};
const SIDES = ["unlocked", "locked", "batched"];
const form = find("#rush");
let reports;

const ms = (value) => `${value.toFixed(value < 10 ? 1 : 0)}\u00a0ms`;
const having = (outcome, visits) => visits.filter((visit) => visit.outcome === outcome);

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function howItWent(name, { stock, books: { sold, stock: left }, holds }) {
  const inHolds = `in ${holds} ${holds === 1 ? "hold" : "holds"}`;
  if (name === "locked") return `One buyer at a time, ${inHolds}, each with its own payment.`;
  if (name === "batched") return `All who waited were served together, ${inHolds}.`;
  if (sold + left === stock) return "No two purchases overlapped this time. Try more buyers.";
  return `The books still say ${left} left: buyers read the same stock and wrote over each other, ` +
    `so ${sold} orders took only ${stock - left} off it.`;
}

function showBooks(side, report, scale) {
  const { stock, books, visits, faults, elapsed_ms } = report;
  const over = Math.max(0, books.sold - stock);
  const verdict = over ? `Oversold by ${over}` : `The books are ${faults.length ? "wrong" : "right"}`;
  say(find(".verdict", side), verdict, faults.length ? "bad" : "good");
  say(find(".sold", side), String(books.sold), faults.length ? "bad" : "good");
  say(find(".of", side), `sold of ${stock}, in ${ms(elapsed_ms)}`);
  find(".capacity", side).style.width = `${(100 * stock) / scale}%`;
  find(".within", side).style.width = `${(100 * (books.sold - over)) / stock}%`;
  find(".beyond", side).style.width = `${(100 * over) / scale}%`;

  const sentences = Object.entries(OUTCOMES)
    .filter(([outcome, [, fate]]) => fate && having(outcome, visits).length)
    .map(([outcome, [, fate]]) => `${having(outcome, visits).length} ${fate}.`);
  say(find(".summary", side), [howItWent(side.id, report), ...sentences].join(" "));
}

function showService(side, { instances, stock, visits }) {
  const orders = having("bought", visits);
  find(".cells", side).replaceChildren(...orders.map(({ buyer, instance }, place) => {
    const className = `instance-${instance} ${place < stock ? "" : "oversold"}`;
    return element("i", { className, title: `${buyer}, served by ${instances[instance]}` });
  }));
  const entry = (className, text) => element("span", {}, element("i", { className }), text);
  const legend = instances.map((name, index) =>
    entry(`instance-${index}`, `${name} ${orders.filter((o) => o.instance === index).length}`));
  if (orders.length > stock) legend.push(entry("oversold", "oversold"));
  find(".legend", side).replaceChildren(...legend);
  find("tbody", side).replaceChildren(...visits.map((visit) =>
    row(visit.buyer, instances[visit.instance], OUTCOMES[visit.outcome][0], ms(visit.waited_ms))));
}

// One line for each buyer, shortest wait first. All sides share the scale.
function plot(side, { visits }, longest) {
  const svg = find(".plot", side);
  const { width, height } = svg.getBoundingClientRect();
  const [left, top, bottom] = [56, 8, height - 20];
  const unit = 10 ** Math.floor(Math.log10(longest / 2));
  const step = Math.ceil(longest / 2 / unit) * unit;
  const y = (wait) => bottom - ((bottom - top) * wait) / (2 * step);
  const slot = (width - left) / visits.length;
  const sorted = visits.toSorted((a, b) => a.waited_ms - b.waited_ms);

  const grid = [0, step, 2 * step].flatMap((wait) => [
    shape("line", { x1: left, x2: width, y1: y(wait), y2: y(wait) }),
    shape("text", { x: left - 6, y: y(wait) + 4, "text-anchor": "end" }, `${+wait.toFixed(2)} ms`),
  ]);
  const bars = sorted.map(({ outcome, instance, waited_ms }, place) => shape("rect", {
    class: outcome === "bought" ? `instance-${instance}` : "empty-handed",
    x: left + place * slot,
    y: y(waited_ms),
    width: slot,
    height: bottom - y(waited_ms),
  }));
  const caption = `${visits.length} buyers by wait; grey got nothing`;
  svg.replaceChildren(...grid, ...bars, shape("text", { x: left, y: height - 4 }, caption));

  const median = sorted[(sorted.length - 1) >> 1].waited_ms;
  const figures = `median ${ms(median)}, longest ${ms(sorted.at(-1).waited_ms)}`;
  say(find(".waits", side), figures);
  svg.setAttribute("aria-label", `Waiting times: ${figures}`);
}

function plotAll() {
  if (!reports) return;
  const waits = SIDES.flatMap((name) => reports[name].visits.map((visit) => visit.waited_ms));
  for (const name of SIDES) plot(find(`#${name}`), reports[name], Math.max(1, ...waits));
}

function show() {
  const scale = Math.max(...SIDES.flatMap((name) => [reports[name].stock, reports[name].books.sold]));
  for (const name of SIDES) {
    const side = find(`#${name}`);
    find(".details", side).hidden = false;
    showBooks(side, reports[name], scale);
    showService(side, reports[name]);
  }
  plotAll();
}

async function rush() {
  const status = find("#rush-status");
  const crowd = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, +value]));
  say(status, `${crowd.buyers} buyers are on their way…`);
  const { answer, reason } = await call("POST", "/page/rush", { body: crowd });
  if (!answer) return say(status, `The rush did not run: ${reason}.`, "bad");
  reports = answer;
  show();
  const sales = SIDES.map((name) => `${reports[name].books.sold} in ${ms(reports[name].elapsed_ms)}`);
  say(status, `Of ${crowd.stock} items, no lock sold ${sales[0]}, locked ${sales[1]}, batched ${sales[2]}.`);
}

form.onsubmit = (event) => {
  event.preventDefault();
  whileBusy(find("button", form), rush);
};

for (const name of SIDES) find(`#${name}`).append(fromTemplate("side"));
addEventListener("resize", plotAll);
