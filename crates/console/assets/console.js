// Every page works without this. It adds live parts, keys, and forms that keep what was typed when they fail.
"use strict";

// A new page's buttons wait this long, so that a double click cannot decide the next request too.
const SETTLE_MS = 500;
const due = new Map();
let page = 0;

const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

function arrive() {
  page += 1;
  due.clear();
  document.querySelectorAll("[data-live]").forEach((part) => due.set(part.dataset.live, "lazy" in part.dataset ? 0 : next(part)));
  document.querySelectorAll(".decision button").forEach((button) => {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), SETTLE_MS);
  });
  count();
}

function show(fresh, url) {
  history[url === location.href ? "replaceState" : "pushState"](null, "", url);
  document.title = fresh.title;
  document.body.replaceWith(fresh.body);
  scrollTo(0, 0);
  arrive();
}

function next(part) {
  return Date.now() + 1000 * (part.dataset.every ?? 5) * (document.hidden ? 5 : 1);
}

function count() {
  const waiting = Number(document.querySelector("[data-count]")?.dataset.count);
  document.title = (waiting ? `(${waiting}) ` : "") + document.title.replace(/^\(\d+\) /, "");
}

async function refresh(url) {
  const [asked, parts] = [page, [...document.querySelectorAll("[data-live]")].filter((part) => part.dataset.live === url)];
  due.set(url, Infinity);
  const response = await fetch(url, { signal: AbortSignal.timeout(15000) }).catch(() => null);
  const fresh = response?.ok && (await parse(response).catch(() => null));
  if (asked !== page) return;
  due.set(url, next(parts[0]));
  document.getElementById("stale").hidden = Boolean(fresh);
  for (const part of fresh ? parts : []) {
    const other = fresh.getElementById(part.id);
    if (other?.dataset.stamp !== part.dataset.stamp && !document.querySelector("form[aria-busy]")) return location.replace(part.dataset.then);
    if (!other || isInUse(part)) continue;
    if (other.dataset.count) part.dataset.count = other.dataset.count;
    if (other.innerHTML !== part.innerHTML) part.replaceChildren(...other.childNodes);
  }
  count();
}

function isInUse(part) {
  const isScrolled = [...part.querySelectorAll(".feed, .short, .scroll")].some((box) => box.scrollTop || box.scrollLeft);
  const selection = getSelection();
  return isScrolled || part.querySelector(":focus-visible, button:hover, [aria-busy]") || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

async function send(event) {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const body = new URLSearchParams(new FormData(form, event.submitter));
  const response = await fetch(form.action, { method: "POST", body }).catch(() => null);
  const fresh = response && (await parse(response));
  if (response?.ok) return show(fresh, response.url);
  const problem = Object.assign(document.createElement("p"), { className: "notice bad", role: "alert" });
  problem.textContent = (fresh?.querySelector("[role=alert]") ?? fresh?.querySelector("h1"))?.textContent ?? "The control plane does not answer. This may or may not have been done.";
  form.querySelector("[role=alert]")?.remove();
  form.prepend(problem);
  form.ariaBusy = null;
}

function press(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.target.matches("input, textarea, select")) return;
  const find = (name) => document.querySelector(`[${name}="${CSS.escape(event.key)}"]`);
  if (find("data-key") || find("data-focus")) event.preventDefault();
  find("data-key")?.click();
  find("data-focus")?.focus();
}

addEventListener("submit", send);
addEventListener("keydown", press);
addEventListener("popstate", () => location.hash || location.reload());
setInterval(() => due.forEach((time, url) => time <= Date.now() && refresh(url)), 100);
arrive();
