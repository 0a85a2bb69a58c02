// Colours for code. A grammar is a pattern for each kind of token; the earliest match wins.
"use strict";

const NUMBER = /(?<![\w'.$])\d[\w.]*/;

const GRAMMARS = {
  python: {
    comment: /#[^\n]*/,
    string: /"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'/,
    keyword: words(`and as assert break class continue def del elif else except finally for from if
      import in is lambda not or pass raise return try while with yield None True False`),
    number: NUMBER,
  },
  loops: {
    mark: words("parallel vectorize unroll group block thread combine barrier prefetch"),
    keyword: words("for if else let where and at over of"),
    number: NUMBER,
  },
  assembly: {
    comment: /(?:# |\/\/)[^\n]*/,
    mark: /^[\w.$]+:/,
    keyword: /^ +[a-z][\w.]*/,
    number: NUMBER,
  },
  cuda: {
    comment: /\/\/[^\n]*/,
    mark: /^ *#[^\n]*|\b__\w+|\b(?:threadIdx|blockIdx)\b/,
    keyword: words("for if else return const void float double int long bool unsigned struct extern"),
    number: NUMBER,
  },
};

function words(list) {
  return new RegExp(`\\b(?:${list.trim().split(/\s+/).join("|")})\\b`);
}

/** For each line of `text`, its pieces: plain strings and coloured spans. */
function highlighted(text, language) {
  const kinds = Object.entries(GRAMMARS[language]);
  const tokens = new RegExp(kinds.map(([, pattern]) => `(${pattern.source})`).join("|"), "gm");
  const lines = [[]];
  const add = (piece, kind) => piece.split("\n").forEach((part, n) => {
    if (n) lines.push([]);
    if (part) lines.at(-1).push(kind ? html(`span.${kind}`, part) : part);
  });
  let end = 0;
  for (const match of text.matchAll(tokens)) {
    add(text.slice(end, match.index));
    add(match[0], kinds[match.slice(1).findIndex(Boolean)][0]);
    end = match.index + match[0].length;
  }
  add(text.slice(end));
  return lines;
}

const MOST_COLOURED = 100_000;

/** A line that is too long wraps under its own indentation. */
function codeBlock(text, language, label) {
  const block = html("pre.code", { tabindex: 0, role: "region", "aria-label": label });
  if (!GRAMMARS[language] || text.length > MOST_COLOURED) return refill(block, text);
  const indents = text.split("\n").map(indentOf);
  const lines = highlighted(text, language);
  return refill(block, lines.map((line, n) => html("div", { style: { "--indent": indents[n] } }, line)));
}

function indentOf(line) {
  return line.length - line.trimStart().length;
}
