// Making elements, and moving among them by keyboard. A string child is always text.
"use strict";

/** `html("td.number", { title }, "3")`. The attributes may be left out. */
function html(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElement(tag), classes, rest);
}

function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function filled(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") {
      for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    } else if (typeof value === "function") {
      element.addEventListener(name, value);
    } else if (value !== null && value !== undefined) {
      element.setAttribute(name, value);
    }
  }
  return refill(element, rest);
}

/** Replaces what it holds. Lists are flattened, and what is not a node or text is left out. */
function refill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node || typeof child === "string") element.append(child);
  }
  return element;
}

/** Makes the items one stop for Tab. The arrow keys, Home and End then move among them. */
function withArrowKeys(container, selector) {
  const items = () => [...container.querySelectorAll(selector)];
  container.addEventListener("focusin", (event) => {
    if (event.target.matches(selector)) setTabStop(container, selector, event.target);
  });
  container.addEventListener("keydown", (event) => {
    if (!event.target.matches(selector) || hasModifier(event)) return;
    const all = items();
    const at = all.indexOf(event.target);
    const moves = {
      ArrowUp: at - 1, ArrowLeft: at - 1, ArrowDown: at + 1, ArrowRight: at + 1,
      Home: 0, End: all.length - 1,
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    const next = all[moves[event.key]];
    next?.focus();
    // An item that opens or closes something waits for Enter.
    if (next && !next.hasAttribute("aria-expanded")) next.click();
  });
  setTabStop(container, selector);
  return container;
}

function setTabStop(container, selector, chosen) {
  const all = [...container.querySelectorAll(selector)];
  for (const item of all) item.tabIndex = item === (chosen ?? all[0]) ? 0 : -1;
}

/** Marks one item as the current one, and makes it the stop for Tab. */
function setCurrent(container, selector, chosen, attribute = "aria-current") {
  for (const item of container.querySelectorAll(selector)) {
    item.setAttribute(attribute, item === chosen);
  }
  if (chosen) setTabStop(container, selector, chosen);
}

function hasModifier(event) {
  return event.ctrlKey || event.metaKey || event.altKey;
}

/** A row of tabs, whose `choose(n)` does what a click on one does. */
function tabList(label, titles, onChoose) {
  const choose = (number) => {
    setCurrent(list, "[role=tab]", list.children[number], "aria-selected");
    onChoose(number);
  };
  const tabs = titles.map((title, n) => html("button", { role: "tab", click: () => choose(n) }, title));
  const list = html("div.tabs", { role: "tablist", "aria-label": label }, tabs);
  return Object.assign(withArrowKeys(list, "[role=tab]"), { choose });
}

/** Scrolls only `scroller`. `scrollIntoView` would also move a notebook that holds the page. */
function reveal(scroller, element) {
  const [outer, inner] = [scroller.getBoundingClientRect(), element.getBoundingClientRect()];
  const margin = 32;
  if (inner.top < outer.top + margin || inner.bottom > outer.bottom - margin) {
    scroller.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 3;
  }
  if (inner.width < outer.width && (inner.left < outer.left || inner.right > outer.right)) {
    scroller.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}

/** A grid of [name, value] pairs. */
function facts(pairs) {
  const shown = pairs.filter(Boolean);
  return html("dl.facts", shown.map(([name, value]) => html("div", html("dt", name), html("dd", value))));
}

function section(heading, ...children) {
  return html("section", html("h3", heading), children);
}

function meter(share) {
  return html("span.meter", { style: { "--share": share }, "aria-hidden": true });
}
