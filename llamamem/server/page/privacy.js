// Forget, export and erase, each after a preview, and the audit log.

import { get, post, request, userPath } from "./api.js";
import * as dom from "./dom.js";
import { hitList } from "./recall.js";

const { action, announce, button, confirmed, count, el, field, idText, muted, stored, time } = dom;

export async function privacyTab(view) {
  const path = userPath(view.user);
  const [held, entries] = await Promise.all([holdings(path), get(`${path}/audit`)]);
  const open = { ...view, path };
  const card = (title, ...content) => el("section.card", {}, el("h2", {}, title), content);
  return el(
    "div.column",
    {},
    view.mayWrite && card("Forget one thing", forgetForm(open)),
    card(
      "Everything held on this customer",
      el("p", {}, `${held}.`),
      el(
        "div.row",
        {},
        button("Export…", () => exportUser(open)),
        view.mayWrite && button("Erase customer…", () => erase(open), "danger"),
      ),
    ),
    card("Audit log", entries.length ? auditTable(entries) : muted("No entries.")),
  );
}

async function holdings(path) {
  const { sessions, messages, facts } = await get(path);
  return `${count(sessions, "session")}, ${count(messages, "message")} and ${count(facts, "fact")}`;
}

function forgetForm({ user, path, refresh }) {
  const subject = el("input", { required: true, placeholder: "For example: the divorce" });
  const onsubmit = action(async () => {
    const preview = await post(`${path}/forget`, { about: subject.value, dry_run: true });
    if (!preview.matches.length) return announce("Nothing matches that, so nothing would go.");
    const amount = ({ messages, facts }) =>
      `${count(messages, "message")} and ${count(facts, "fact")}`;
    const content = [
      el("p", {}, `${amount(preview)} will go for good.`),
      preview.still_held_in.map((session) =>
        el("p.failure", {}, "It stays in the title, state or metadata of ", idText(session), "."),
      ),
      hitList(user, preview.matches),
    ];
    if (await confirmed("Forget these?", "Forget", content)) {
      // By id, since a second search might match more than was shown.
      const message_ids = preview.matches.map((hit) => hit.source_id);
      await refresh(`Forgot ${amount(await post(`${path}/forget`, { message_ids }))}.`);
    }
  });
  return el("form.row", { onsubmit }, field("Subject", subject), el("button", {}, "Preview"));
}

async function exportUser({ user, path, refresh }) {
  const content = el("p", {}, `${await holdings(path)} will be saved on this computer as JSON.`);
  if (await confirmed("Export this customer?", "Download", content, "primary")) {
    const href = URL.createObjectURL(await (await request("GET", `${path}/export`)).blob());
    el("a", { href, download: `${user.replaceAll(/[^\w-]/g, "_").slice(0, 80)}.json` }).click();
    await refresh("The export was downloaded.");
    URL.revokeObjectURL(href);
  }
}

async function erase({ user, path, refresh }) {
  const content = [
    el("p", {}, el("b", {}, idText(user))),
    el("p", {}, `${await holdings(path)} will go for good, with all that was derived from them.`),
  ];
  if (await confirmed("Erase this customer?", "Erase everything", content)) {
    const receipt = await (await request("DELETE", path)).json();
    await refresh(`Erased ${count(receipt.messages, "message")} and all derived from them.`);
  }
}

function auditTable(entries) {
  const amounts = (counts) =>
    Object.entries(counts)
      .filter(([, value]) => value)
      .map(([name, value]) => `${name.replaceAll("_", " ")}: ${value}`)
      .join(", ");
  const row = (cell, values) => el("tr", {}, values.map((value) => el(cell, {}, value)));
  const rows = entries
    .toReversed()
    .map((it) => row("td", [time(it.timestamp), it.action, stored(it.actor ?? ""), amounts(it.counts)]));
  return el("table", {}, el("thead", {}, row("th", ["When", "What", "Who", "How much"])), el("tbody", {}, rows));
}
