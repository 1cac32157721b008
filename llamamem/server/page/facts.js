// What is known about a customer: each fact with its quote and its history.

import { get, post, request, segment, userPath } from "./api.js";
import * as dom from "./dom.js";

const { action, button, confirmed, count, el, field, idText, linkTo, muted, stored, tag, time } = dom;

export async function factsTab(view) {
  const path = `${userPath(view.user)}/facts`;
  const facts = await get(path, { history: true });
  const replacedBy = Map.groupBy(facts, (it) => it.superseded_by);
  const historyOf = (fact) => (replacedBy.get(fact.id) ?? []).flatMap((it) => [it, ...historyOf(it)]);
  const current = (replacedBy.get(null) ?? []).toReversed();
  return el(
    "div.column",
    {},
    current.length ? null : muted("No facts are known about this customer."),
    current.map((fact) => factCard({ ...view, path }, fact, historyOf(fact))),
    view.mayWrite && factForm({ ...view, path }, "Add a fact", { text: "" }),
  );
}

function factCard(view, fact, history) {
  const editor = factForm(view, "Corrected fact", { ...fact, text: fact.statement });
  editor.hidden = true;
  function toggleEditor() {
    editor.hidden = !editor.hidden;
    editor.querySelector("input").focus();
  }
  const actions = [
    button("Correct", toggleEditor, "quiet"),
    button("Remove…", () => remove(view, fact, history), "quiet"),
  ];
  const earlier = history.map((it) => el("li", {}, stored(it.statement, "s"), source(view, it)));
  return el(
    "article.card",
    {},
    el(
      "div.row.spread",
      {},
      el("h2.fact", {}, stored(fact.statement), fact.standing && tag("In every prompt")),
      view.mayWrite && el("div.row", {}, actions),
    ),
    source(view, fact),
    history.length > 0 && [el("h3", {}, "Earlier"), el("ul.history", {}, earlier)],
    view.mayWrite && editor,
  );
}

function source({ user }, fact) {
  if (fact.message_id === null) return muted("Added by hand · ", time(fact.timestamp));
  const href = linkTo({ user, session: fact.session_id, message: fact.message_id });
  const session = el("a", { href }, idText(fact.session_id));
  return muted(stored(fact.quote, "q"), " · ", time(fact.timestamp), " · ", session);
}

function factForm({ path, refresh }, label, { text, topic, standing = false }) {
  const input = el("input", { value: text, required: true });
  const always = el("input", { type: "checkbox", checked: standing });
  const onsubmit = action(async () => {
    await post(path, { text: input.value, topic, standing: always.checked });
    await refresh("The fact was saved.");
  });
  const choice = el("label.choice", {}, always, "In every prompt");
  return el("form.row", { onsubmit }, field(label, input), choice, el("button.primary", {}, "Save"));
}

async function remove({ path, refresh }, fact, history) {
  const earlier = history.length ? `, with ${count(history.length, "earlier version")}` : "";
  const content = [
    el("p", {}, el("b", {}, stored(fact.statement))),
    el("p", {}, `It will go for good${earlier}. To remove the messages too, use Privacy.`),
  ];
  if (await confirmed("Remove this fact?", "Remove fact", content)) {
    await request("POST", `${path}/${segment(fact.id)}/remove`);
    await refresh("The fact was removed.");
  }
}
