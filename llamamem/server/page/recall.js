// What a prompt holds, for a new question or a past reply, with a picture of its tokens.

import { get, post, sessionPath, userPath } from "./api.js";
import { action, el, field, idText, linkTo, muted, number, stored, tag, time } from "./dom.js";

const PARTS = {
  system: "Instructions",
  summary: "Summary",
  turns: "Recent turns",
  state: "State",
  recalled: "Recalled",
  documents: "Documents",
};
const KINDS = { fact: "Fact", summary: "Summary", tool: "Tool" };
const SPEAKERS = { user: "Customer", assistant: "Assistant" };

export async function recallTab({ user }) {
  const sessions = (await get(`${userPath(user)}/sessions`)).reverse();
  const ids = [`new-${Math.random()}`, ...sessions.map((it) => it.session_id)];
  const names = ["A new session", ...sessions.map((it) => it.title ?? it.session_id)];
  const where = el("select", {}, names.map((name) => el("option", {}, name)));
  const question = el("input", { required: true, placeholder: "Something the customer might ask" });
  const answer = el("div", { ariaLive: "polite" });
  const onsubmit = action(async () => {
    const path = `${sessionPath(user, ids[where.selectedIndex])}/preview`;
    const found = await post(path, { question: question.value });
    answer.replaceChildren(el("div.card", {}, explanationView(user, found)));
  });
  return el(
    "div.column",
    {},
    el(
      "form.row",
      { onsubmit },
      field("What would be recalled for this?", question),
      el("label.short", {}, "Asked in", where),
      el("button.primary", {}, "Show"),
    ),
    muted("No model is called, and nothing is stored."),
    answer,
  );
}

export function explanationView(user, { tokens, limits, summary, turns, recalled, warnings }) {
  const folded = (title, hits) =>
    hits.length > 0 &&
    el("details", {}, el("summary", {}, `${title} (${hits.length})`), hitList(user, hits));
  return el(
    "div.explanation",
    {},
    tokenPicture(tokens, limits),
    warnings.map((text) => el("p.failure", {}, text)),
    el("h3", {}, "Recalled from memory"),
    recalled.hits.length ? hitList(user, recalled.hits) : muted("Nothing was recalled."),
    folded("Did not fit", recalled.missed),
    folded("Summary of this session", summary ? [summary] : []),
    folded("Recent turns", turns),
  );
}

function tokenPicture(tokens, limits) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const parts = Object.keys(PARTS).filter((part) => tokens[part] > 0);
  const used = sum(parts.map((part) => tokens[part]));
  const budget = tokens.system + sum(Object.values(limits));
  const caption = `${number(used)} tokens used, of ${number(budget)} allowed`;
  const slices = parts.map((part) => {
    const slice = el(`span.${part}`, { title: `${PARTS[part]}: ${number(tokens[part])}` });
    slice.style.flexGrow = tokens[part];
    return slice;
  });
  const keys = parts.map((part) =>
    el("li", {}, el(`span.swatch.${part}`), `${PARTS[part]} `, el("b", {}, number(tokens[part]))),
  );
  return el(
    "figure",
    {},
    el("figcaption", {}, caption),
    el("div.bar", { ariaHidden: "true" }, slices),
    el("ul.legend", {}, keys),
  );
}

export function hitList(user, hits) {
  const items = hits.map((hit) => {
    const message = ["message", "tool"].includes(hit.kind) ? hit.source_id : null;
    const href = linkTo({ user: hit.owner ?? user, session: hit.session_id, message });
    const speaker = Object.hasOwn(SPEAKERS, hit.speaker) ? SPEAKERS[hit.speaker] : hit.speaker;
    return el(
      "li",
      {},
      el(
        "div.byline",
        {},
        el("b", {}, KINDS[hit.kind] ?? stored(speaker)),
        time(hit.timestamp),
        hit.session_id !== null && el("a", { href }, idText(hit.session_id)),
        hit.owner !== null && el("span", {}, "shared by ", idText(hit.owner)),
        hit.relevance > 0 && el("span", {}, `${Math.round(hit.relevance * 100)}% match`),
        hit.outdated && tag("Since corrected", "warning"),
      ),
      stored(hit.text.trim(), "p.text"),
    );
  });
  return el("ul.hits", {}, items);
}
