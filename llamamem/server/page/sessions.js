// A customer's sessions: the list, one transcript with its tool steps, and waiting approvals.

import { get, parseExactly, post, segment, sessionPath, userPath } from "./api.js";
import * as dom from "./dom.js";
import { explanationView } from "./recall.js";

const { button, confirmed, count, el, field, idText, linkTo, muted, stored, tag, time } = dom;
const SESSIONS_PER_PAGE = 30;
const MESSAGES_PER_PAGE = 40;
const MASK = "**";
const SPEAKERS = { user: "Customer", assistant: "Assistant", system: "System" };

export async function sessionsTab(view) {
  const newest = await sessionsBefore(view.user);
  if (!newest.length) return muted("This customer has no sessions.");
  const session = view.session ?? newest[0].session_id;
  const info = newest.find((it) => it.session_id === session);
  const open = { ...view, session, path: sessionPath(view.user, session) };
  return el("div.sessions", {}, sessionList(open, newest), await transcript(open, info));
}

async function sessionsBefore(user, before) {
  const query = { limit: SESSIONS_PER_PAGE, before };
  return (await get(`${userPath(user)}/sessions`, query)).reverse();
}

function sessionList({ user, session }, newest) {
  const list = el("ul.picker");
  let oldest;
  const more = button("Older sessions", async () => {
    append(await sessionsBefore(user, oldest))[0]?.focus();
  });
  function append(page) {
    const links = page.map((it) =>
      el(
        "a",
        {
          href: linkTo({ user, session: it.session_id }),
          ariaCurrent: it.session_id === session ? "true" : null,
        },
        idText(it.title ?? it.session_id),
        el("small", {}, time(it.last_active), ` · ${count(it.messages, "message")}`),
        it.pending > 0 && tag("Needs approval", "warning"),
      ),
    );
    list.append(...links.map((link) => el("li", {}, link)));
    oldest = page.at(-1)?.session_id;
    more.hidden = page.length < SESSIONS_PER_PAGE;
    return links;
  }
  append(newest);
  return el("nav", { ariaLabel: "Sessions" }, list, more);
}

async function transcript(view, info) {
  const read = (before) => get(`${view.path}/messages`, { limit: MESSAGES_PER_PAGE, before });
  const [newest, pending] = await Promise.all([read(), get(`${view.path}/pending`)]);
  const list = el("ol.transcript", { tabIndex: -1 });
  let oldest;
  const earlier = button("Earlier messages", async () => {
    prepend(await read(oldest));
    if (earlier.hidden) list.focus();
  });
  function prepend(page) {
    const shown = page.filter((it) => it.role !== "system" || it.text);
    const items = shown.map((it) => messageView(view, it));
    const sought = items[shown.findIndex((it) => it.id === view.message)];
    sought?.classList.add("sought");
    list.prepend(...items);
    oldest = page[0]?.id;
    earlier.hidden = page.length < MESSAGES_PER_PAGE;
  }
  prepend(newest);
  while (view.message && !earlier.hidden && !list.querySelector(".sought")) {
    prepend(await read(oldest));
  }
  const title = el("h2", {}, idText(info?.title ?? view.session));
  const erase =
    view.mayWrite && button("Erase session…", () => eraseSession(view, info), "quiet.danger");
  return el(
    "section",
    { ariaLabel: "Transcript" },
    el("div.row.spread", {}, title, erase),
    pending.map((call) => approval(view, call)),
    earlier,
    list,
  );
}

function messageView(view, message) {
  if (message.role === "tool") {
    const outcome = message.outcome && tag(message.outcome, "warning");
    return el("li.step", {}, step(["Result of ", stored(message.name ?? "tool"), outcome], message.text));
  }
  const calls = message.tool_calls.map((it) => step(["Called ", stored(it.name)], it.arguments));
  if (calls.length && !message.text) return el("li.step", {}, calls);
  const speaker = el("b", {}, SPEAKERS[message.role]);
  const name = message.name && stored(message.name);
  const isReply = message.role === "assistant" && !calls.length;
  return el(
    `li.message.${message.role}`,
    {},
    el("div.byline", {}, speaker, name, time(message.timestamp), message.cut && tag("cut off")),
    stored(message.text, "p.text"),
    message.attachments.map((kind) => tag(`Attached ${kind}`)),
    calls,
    isReply && why(view, message),
  );
}

function step(label, text) {
  const gist = el("span.gist", {}, stored(text.slice(0, 200)));
  return el("details", {}, el("summary", {}, el("span", {}, label), gist), stored(text, "pre"));
}

function why({ user, path }, message) {
  const answer = el("div", {}, muted("Loading…"));
  async function load() {
    try {
      const found = await get(`${path}/messages/${segment(message.id)}/explanation`);
      answer.replaceChildren(explanationView(user, found));
    } catch (error) {
      answer.replaceChildren(muted(`Cannot say: ${error.message}.`));
    }
  }
  const ontoggle = ({ target }) => target.open && load();
  return el("details.why", { ontoggle }, el("summary", {}, "Why this reply?"), answer);
}

function approval({ path, mayWrite, refresh }, call) {
  const reason = el("input", { name: "reason" });
  async function decide(approve) {
    const decision = { call_id: call.id, approve, reason: reason.value };
    if (approve && call.is_masked) decision.arguments = typedArguments();
    try {
      await post(`${path}/reply`, { decisions: [decision] });
    } catch (error) {
      if (error.status !== 400) await refresh(); // The tool may have run before the model failed.
      throw error;
    }
    await refresh(approve ? "Approved." : "Refused.");
  }
  const inputs = new Map();
  const values = Object.entries(call.arguments).map(([name, value]) => {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    if (mayWrite && call.is_masked && text.includes(MASK)) {
      inputs.set(name, el("input", { value: text, ariaLabel: name, autocomplete: "off" }));
    }
    return [stored(name, "dt"), stored(inputs.get(name) ?? spelt(text), "dd")];
  });
  function typedArguments() {
    const typed = [...inputs].map(([name, { value }]) => [
      name,
      typeof call.arguments[name] === "string" ? value : parseExactly(value),
    ]);
    return { ...call.arguments, ...Object.fromEntries(typed) };
  }
  return el(
    "section.card.approval",
    { ariaLabel: "Waiting for approval" },
    el("h3", {}, "Waiting for approval: ", stored(call.name, "code")),
    el("dl", {}, values),
    inputs.size > 0 && muted("The masked parts were not stored. To approve, type them in."),
    mayWrite &&
      el(
        "div.row",
        {},
        field("Reason for refusing", reason),
        button("Refuse", () => decide(false)),
        button("Approve", () => decide(true), "primary"),
      ),
  );
}

/** With invisible marks written out, since they could make an argument read as another. */
const spelt = (text) => text.replaceAll(/\p{Cf}/gu, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);

async function eraseSession({ user, session, path, refresh }, info) {
  const messages = info ? `Its ${count(info.messages, "message")}` : "Its messages";
  const warning = `${messages}, and the facts and summaries from them, will go for good.`;
  const content = [el("p", {}, el("b", {}, idText(session))), el("p", {}, warning)];
  if (await confirmed("Erase this session?", "Erase session", content)) {
    await post(`${path}/erase`);
    history.replaceState(null, "", linkTo({ user }));
    await refresh("The session was erased.");
  }
}
