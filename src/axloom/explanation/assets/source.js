// The user's source. A line that the data names is known by its number in `source.lines`.
"use strict";

class SourcePane {
  #source;
  #buttons = new Map();

  constructor(source, onChoose) {
    this.#source = source;
    const numbers = new Map(source.lines.map((place, number) => [String(place), number]));
    const row = (file, line, text, pieces) => {
      const code = html("code", { style: { "--indent": indentOf(text) } },
        html("span.indent", text.slice(0, indentOf(text))), pieces.map(breakableCode));
      const parts = [html("span.line-number", String(line)), html("span.badge"), code];
      const number = numbers.get(String([file, line]));
      if (number === undefined) return html("div.line", parts);
      this.#buttons.set(number, html("button.line", { click: () => onChoose(number) }, parts));
      return this.#buttons.get(number);
    };
    const excerpt = (file, { first, lines }) => {
      const coloured = highlighted(lines.map((text) => text.trimStart()).join("\n"), "python");
      return html("div.excerpt", lines.map((text, n) => row(file, first + n, text, coloured[n])));
    };
    const files = source.files.map(({ name, excerpts }, file) =>
      html("div.file", html("h2", name), excerpts.map((each) => excerpt(file, each))));
    const hasCode = source.files.some((file) => file.excerpts.some((each) => each.lines.some(Boolean)));
    const why = files.length ? "The source is not available, so only its line numbers are shown."
      : "No line of yours is behind this call. The framework's own are not shown.";
    const content = html("div.files", hasCode || html("p.empty", why), files);
    this.element = html("section.pane.source", { "aria-label": "Source" }, content);
    withArrowKeys(this.element, "button.line");
  }

  /** `badgeOf(number)` is what stands beside a line. */
  setBadges(badgeOf) {
    for (const [number, button] of this.#buttons) {
      refill(button.querySelector(".badge"), badgeOf(number));
    }
  }

  /** Marks these lines, and shows `chosen` or else the first. */
  mark(numbers, chosen = numbers[0]) {
    for (const [number, button] of this.#buttons) {
      button.setAttribute("aria-current", numbers.includes(number));
    }
    const button = this.#buttons.get(chosen);
    if (!button) return;
    setTabStop(this.element, "button.line", button);
    reveal(this.element, button);
  }

  /** A line quoted elsewhere, which leads to its place here. */
  quoted(number) {
    const [file, line] = this.#source.lines[number];
    const { name, excerpts } = this.#source.files[file];
    const { first, lines } = excerpts.findLast((each) => each.first <= line);
    const code = highlighted(lines[line - first].trim(), "python")[0].map(breakableCode);
    const click = () => this.mark([number]);
    return html("button.quoted", { click, title: `${name}:${line}` },
      html("span.line-number", String(line)), html("code", code));
  }
}

/** A line may then wrap after a bracket or before a dot, and not within a name or an arrow. */
function breakableCode(piece) {
  if (typeof piece !== "string") return piece;
  const parts = piece.split(/(?<=[([])|(?<=\)|\.\w+)(?=\.)|(?=->)|(?<=->)/);
  return parts.map((part, n) => [n > 0 && html("wbr"), part === "->" ? html("span.unbroken", part) : part]);
}
