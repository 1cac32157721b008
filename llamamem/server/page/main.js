// Signing in, finding a customer, and showing the place that the address names.

import { credentials, get } from "./api.js";
import { action, announce, count, el, idText, linkTo, muted } from "./dom.js";
import { factsTab } from "./facts.js";
import { privacyTab } from "./privacy.js";
import { recallTab } from "./recall.js";
import { sessionsTab } from "./sessions.js";

const TABS = { Sessions: sessionsTab, Facts: factsTab, Recall: recallTab, Privacy: privacyTab };
const TYPING_PAUSE_MS = 150;

const one = (selector) => document.querySelector(selector);
const searchBox = one("#finder input");
let grant;
// A slow answer must not replace a newer one, least of all another customer's.
let latestSearch, latestView;

async function start() {
  try {
    grant = credentials.get() && (await get("token"));
  } catch (error) {
    credentials.clear();
    announce("", error.message);
  }
  one("#sign-in").hidden = Boolean(grant);
  one("#desk").hidden = one("#signed-in").hidden = !grant;
  if (!grant) return one("#sign-in input").focus();
  const tenant = grant.tenant ?? credentials.get().tenant;
  const facts = [grant.name, tenant && `tenant ${tenant}`, grant.read_only && "read-only"];
  one("#who").textContent = facts.filter(Boolean).join(" · ");
  one("#finder").hidden = grant.user !== null;
  await Promise.all([findCustomers(), show()]);
  if (place().user === undefined) searchBox.focus();
}

function place() {
  const named = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { ...named, user: grant.user ?? named.user };
}

async function findCustomers(after) {
  if (grant.user !== null) return [];
  const mine = (latestSearch = {});
  const { users, total } = await get("users", { q: searchBox.value.trim(), after });
  if (mine !== latestSearch) return users;
  const list = one("#finder ul");
  const links = users.map((user) => el("a", { href: linkTo({ user }) }, idText(user)));
  if (after === undefined) list.replaceChildren();
  list.append(...links.map((link) => el("li", {}, link)));
  if (after !== undefined) links[0]?.focus();
  one("#finder .count").textContent = count(total, "customer");
  one("#finder .more").hidden = !users.length || list.children.length >= total;
  one("#finder .more").onclick = action(() => findCustomers(users.at(-1)));
  markCustomer();
  return users;
}

function markCustomer() {
  const current = linkTo({ user: place().user });
  for (const link of document.querySelectorAll("#finder a")) {
    link.ariaCurrent = link.getAttribute("href") === current ? "true" : null;
  }
}

async function show() {
  const mine = (latestView = {});
  const { user, session, message, ...named } = place();
  const main = one("main");
  one("#desk").classList.toggle("has-customer", user !== undefined);
  markCustomer();
  if (user === undefined) return main.replaceChildren(muted("Choose a customer."));

  const tab = Object.hasOwn(TABS, named.tab) ? named.tab : "Sessions";
  const links = Object.keys(TABS).map((name) =>
    el("a", { href: linkTo({ user, tab: name }), ariaCurrent: name === tab ? "page" : null }, name),
  );
  const heading = el("h1", { tabIndex: -1 }, idText(user));
  const panel = el("div", {}, muted("Loading…"));
  const back = grant.user === null && el("a.back", { href: "#" }, "← All customers");
  main.replaceChildren(
    el("div", {}, back, heading, el("nav.tabs", { ariaLabel: "Customer" }, links), panel),
  );
  heading.focus({ preventScroll: true });

  async function refresh(notice) {
    await Promise.all([show(), findCustomers()]);
    announce(notice);
  }
  try {
    const content = await TABS[tab]({ user, session, message, mayWrite: !grant.read_only, refresh });
    if (mine !== latestView) return;
    panel.replaceChildren(content);
    // The keyboard goes on from what was chosen, not from the top.
    const chosen = panel.querySelector(".sought") ?? (session && panel.querySelector("h2"));
    if (chosen) Object.assign(chosen, { tabIndex: -1 }).focus();
  } catch (error) {
    panel.replaceChildren(el("p.failure", { role: "alert" }, error.message));
  }
}

one("#sign-in").onsubmit = action(({ target: form }) => {
  credentials.set({ token: form.token.value.trim(), tenant: form.tenant.value || null });
  form.token.value = "";
  return start();
});
one("#sign-out").onclick = () => {
  credentials.clear();
  location.replace(location.pathname);
};

let typingTimer;
searchBox.oninput = () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(action(() => findCustomers()), TYPING_PAUSE_MS);
};
one("#finder form").onsubmit = action(async () => {
  clearTimeout(typingTimer);
  const users = await findCustomers();
  const user = users.length === 1 ? users[0] : users.find((id) => id === searchBox.value.trim());
  if (user !== undefined) location.hash = linkTo({ user });
});
window.onhashchange = () => {
  announce();
  one("dialog")?.close(); // It was about the place that has just been left.
  if (grant) show();
};
action(start)();
