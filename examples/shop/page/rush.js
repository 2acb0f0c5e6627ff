// Asks the server for a rush, and draws its two reports side by side.

import { call, element, find, fromTemplate, row, say } from "./dom.js";

const ANSWERS = { bought: "Bought", sold_out: "Sold out", refused: "Refused", unknown: "Unknown" };
const SIDES = ["locked", "unlocked"];
const form = find("#rush");
let reports;

const ms = (value) => `${value.toFixed(value < 10 ? 1 : 0)} ms`;
const having = (outcome, visits) => visits.filter((visit) => visit.outcome === outcome);

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function showBooks(side, { stock, books, visits, faults }, scale) {
  const over = Math.max(0, books.sold - stock);
  const verdict = over ? `Oversold by ${over}` : `The books are ${faults.length ? "wrong" : "right"}`;
  say(find(".verdict", side), verdict, faults.length ? "bad" : "good");
  say(find(".sold", side), String(books.sold), faults.length ? "bad" : "good");
  say(find(".of", side), `sold from a stock of ${stock}`);
  find(".capacity", side).style.width = `${(100 * stock) / scale}%`;
  find(".within", side).style.width = `${(100 * (books.sold - over)) / stock}%`;
  find(".beyond", side).style.width = `${(100 * over) / scale}%`;

  const others = { sold_out: "heard “sold out”", refused: "were refused", unknown: "got no answer" };
  const sentences = Object.entries(others)
    .filter(([outcome]) => having(outcome, visits).length)
    .map(([outcome, fate]) => `${having(outcome, visits).length} ${fate}.`);
  say(find(".summary", side), [`The books say ${books.stock} left.`, ...sentences].join(" "));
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
    row(visit.buyer, instances[visit.instance], ANSWERS[visit.outcome], ms(visit.waited_ms))));
}

// One line for each buyer, shortest wait first. Both sides share the scale.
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
  const caption = `${visits.length} buyers by wait; grey ones got nothing`;
  svg.replaceChildren(...grid, ...bars, shape("text", { x: left, y: height - 4 }, caption));

  const median = sorted[(sorted.length - 1) >> 1].waited_ms;
  const figures = `median ${ms(median)}, longest ${ms(sorted.at(-1).waited_ms)}`;
  say(find(".waits", side), figures);
  svg.setAttribute("aria-label", `Waiting times: ${figures}`);
}

function plotBoth() {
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
  plotBoth();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const [button, status] = [find("button", form), find("#rush-status")];
  if (button.ariaDisabled === "true") return;
  const crowd = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, +value]));
  button.ariaDisabled = true;
  say(status, `${crowd.buyers} buyers are on their way…`);
  try {
    reports = await call("POST", "/page/rush", crowd);
    show();
    const [on, off] = SIDES.map((name) => reports[name].books.sold);
    say(status, `From a stock of ${crowd.stock}: ${on} sold with the lock, ${off} without.`);
  } catch (error) {
    say(status, `The rush did not run: ${error.message}.`, "bad");
  }
  button.ariaDisabled = false;
};

for (const name of SIDES) find(`#${name}`).append(fromTemplate("side"));
addEventListener("resize", plotBoth);
