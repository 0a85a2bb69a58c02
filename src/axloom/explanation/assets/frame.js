// What every page has: a heading, the source, one of several views, and the details of a choice.
//
// A view has a `title`, an `element`, `show()` for when it appears, `badgeOf(line)`,
// `chooseLine(line)` and perhaps `keys`, a function for each key.
"use strict";

/** In per cent of the window. */
const NARROWEST_PANE = 12;

class Frame {
  #views = [];
  #view;
  #tabs;
  #details = html("section.pane.details", { "aria-label": "Details" });
  #content = html("div.view", { role: "tabpanel" });

  constructor(data) {
    this.data = data;
    this.source = new SourcePane(data.source, (line) => this.#view.chooseLine(line));
  }

  /** `figures` are [value, what it is] pairs, and `hints` are [key, what it does] pairs. */
  start({ subtitle, figures, views, hints = [] }) {
    document.title = `${this.data.name} · axloom`;
    this.#views = views;
    this.#tabs = tabList("Views", views.map((view) => view.title), (n) => this.#show(views[n]));
    const figure = ([value, label]) => html("li", html("b", value), " ", label);
    const hint = ([key, action]) => html("span", key.split(" ").map((k) => html("kbd", k)), action);
    const common = [["Tab", "next pane"], ["↑ ↓", "select"], [`1–${views.length}`, "view"]].slice(0, views.length > 1 ? 3 : 2);
    document.body.append(
      html("header",
        html("span.brand", "axloom"), html("h1", this.data.name), html("span.subtitle", subtitle),
        html("ul.figures", figures.filter(Boolean).map(figure)), themeButton()),
      html("main",
        this.source.element,
        html("section.pane.centre", this.#tabs, this.#content),
        this.#details,
        divider("left", "Width of the source"), divider("right", "Width of the details")),
      html("footer", [...common, ...hints].map(hint)));
    document.addEventListener("keydown", (event) => this.#press(event));
    this.#tabs.choose(0);
  }

  open(view) {
    this.#tabs.choose(this.#views.indexOf(view));
  }

  showDetails(...children) {
    const hadFocus = this.#details.contains(document.activeElement);
    refill(this.#details, children).scrollTop = 0;
    if (hadFocus) this.#details.querySelector("h2")?.focus({ preventScroll: true });
  }

  #show(view) {
    this.#view = view;
    const hadFocus = this.#content.contains(document.activeElement);
    refill(this.#content, view.element).setAttribute("aria-label", view.title);
    this.source.setBadges((line) => view.badgeOf(line));
    view.show();
    if (hadFocus) this.#tabs.querySelector("[aria-selected=true]").focus();
  }

  #press(event) {
    // Some keyboards need AltGr, which arrives as Ctrl and Alt, for a bracket.
    if (event.target.matches("input, select") || event.metaKey || event.ctrlKey !== event.altKey) return;
    if (this.#views[event.key - 1]) this.#tabs.choose(event.key - 1);
    else this.#view.keys?.[event.key]?.();
  }
}

function detailsHeading(kind, title) {
  return html("h2", { tabindex: -1 }, html("span.kind", kind), html("span", title));
}

/** Dragging it, or an arrow key, sets the width of the pane on that side. */
function divider(side, label) {
  const sign = side === "left" ? 1 : -1;
  const widthOf = (each) => parseFloat(getComputedStyle(element.parentElement).getPropertyValue(`--${each}`));
  const resize = (percent) => {
    const most = 100 - NARROWEST_PANE - widthOf(side === "left" ? "right" : "left");
    const width = Math.min(Math.max(percent, NARROWEST_PANE), most);
    element.parentElement.style.setProperty(`--${side}`, `${width}%`);
    element.ariaValueNow = Math.round(width);
  };
  const element = html(`div.divider.${side}`, {
    role: "separator", tabindex: 0, "aria-label": label, "aria-orientation": "vertical",
    pointerdown: (event) => element.setPointerCapture(event.pointerId),
    pointermove: (event) => {
      if (element.hasPointerCapture(event.pointerId)) resize(50 + sign * ((100 * event.clientX) / innerWidth - 50));
    },
    keydown: (event) => {
      const step = { ArrowLeft: -4, ArrowRight: 4 }[event.key];
      if (step) resize(widthOf(side) + sign * step);
    },
  });
  return element;
}

function themeButton() {
  const root = document.documentElement;
  const click = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  };
  return html("button.tool", { click, title: "Light or dark", "aria-label": "Light or dark" }, "◐");
}

function pageData() {
  return JSON.parse(document.getElementById("data").textContent);
}

/** A view of sentences under their headings, or none if there is no sentence.
 * A note is a sentence, or has one as its `text` beside the `lines` to quote. */
function notesViews(frame, title, notes) {
  const card = (note) =>
    html("div.card", html("p", sentence(note.text ?? note)), (note.lines ?? []).map((line) => frame.source.quoted(line)));
  const sections = Object.entries(notes).filter(([, texts]) => texts.length).map(([heading, texts]) =>
    section(heading, texts.map(card)));
  const show = () => {
    frame.source.mark([]);
    frame.showDetails();
  };
  const element = html("div.notes", sections);
  return sections.length ? [{ title, element, show, badgeOf: () => null, chooseLine: () => {} }] : [];
}
