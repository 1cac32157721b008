// Builds the page from elements and text nodes only, so that stored text can never be markup.

import { parameters } from "./api.js";

/** `tag` may carry classes, as in "p.muted". Children that are false or null are left out. */
export function el(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Stored text, set apart so that its direction marks cannot reorder what is around it. */
export const stored = (text, tag = "bdi") => el(tag, { dir: "auto" }, text);
export const idText = (id) => stored(id === "" ? "(empty id)" : id);
export const tag = (text, tone = "plain") => el(`span.tag.${tone}`, {}, text);
export const muted = (...children) => el("p.muted", {}, children);
export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const linkTo = (place) => `#${parameters(place)}`;

const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
export const time = (iso) => el("time", { dateTime: iso }, TIME.format(new Date(iso)));

/** Tell the user what was done, or what went wrong. */
export function announce(notice = "", problem = "") {
  document.querySelector("#notice").textContent = notice;
  document.querySelector("#problem").textContent = problem;
}

/** An event handler that runs once at a time, and shows any failure. */
export function action(work) {
  let isBusy = false;
  return async (event) => {
    event?.preventDefault();
    if (isBusy) return;
    const source = event?.submitter ?? event?.currentTarget;
    isBusy = true;
    source?.setAttribute("aria-busy", "true");
    announce();
    try {
      await work(event);
    } catch (error) {
      announce("", error.message);
    } finally {
      isBusy = false;
      source?.removeAttribute("aria-busy");
    }
  };
}

export const button = (label, work, tone = "plain") =>
  el(`button.${tone}`, { type: "button", onclick: action(work) }, label);

export const field = (label, input) => el("label", {}, label, input);

/** Ask before something that cannot be undone. Resolves to true if the user confirms. */
export function confirmed(title, label, content, tone = "danger") {
  const choices = el(
    "form.row",
    { method: "dialog" },
    el("button", { value: "", autofocus: true }, "Cancel"),
    el(`button.${tone}`, { value: "yes" }, label),
  );
  const body = el("div.scrolls", { tabIndex: 0 }, content);
  const dialog = el("dialog", { ariaLabel: title }, el("h2", {}, title), body, choices);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
