// A kernel's code at each step, and its buffers.
"use strict";

const FORMS = [
  { title: "Operations", key: "operations", language: "loops",
    note: "What the loop nest computes, as index expressions." },
  { title: "Separate", key: "separate", language: "loops",
    note: "Before inlining: each operation has loops of its own." },
  { title: "Inlined", key: "inlined", language: "loops",
    note: "After inlining: producers share their readers' loops. Each temporary is still whole." },
  { title: "Compacted", key: "compacted", language: "loops",
    note: "After compaction: each temporary keeps only its live slices." },
  { title: "Assembly", key: "assembly", language: "assembly", note: "The loop nest's machine code." },
];
const CUDA_FORM = { title: "CUDA", key: "cuda", language: "cuda", note: "The whole kernel, without the common helpers." };
const BUFFERS = { title: "Buffers", key: "buffers", note: "Its arguments and temporaries, with what compaction saved." };

/** It stays the same from one kernel to the next. */
let chosenForm = FORMS.findIndex((form) => form.key === "compacted");

function kernelCode(data, kernel) {
  const nests = [...groupBy(kernel.nests, (nest) => nest.listing).values()];
  const body = html("div");
  const show = (n) => refill(body, nestCode(data, kernel, data.listings[nests[n][0].listing]));
  const option = (alike, n) => html("option",
    `${n + 1}. ${operationsOf(alike[0])}${alike[0].isTail ? ", on the last thread" : ""}`,
    alike.length > 1 && ` ×${alike.length}`);
  const change = (event) => show(event.target.selectedIndex);
  const chooser = nests.length > 1 && html("select", { change, "aria-label": "Loop nest" }, nests.map(option));
  show(0);
  return section(kernel.nests.length > 1 ? `${kernel.nests.length} loop nests` : "Loop nest", chooser, body);
}

function nestCode(data, kernel, listing) {
  const forms = [...FORMS.slice(0, -1), kernel.launch ? CUDA_FORM : FORMS.at(-1), BUFFERS];
  const texts = { ...listing, cuda: data.cuda[kernel.launch?.cuda] };
  const isShared = listing.kernel !== kernel.number;
  const body = html("div", { role: "tabpanel" });
  const tabs = tabList("Forms of the code", forms.map((form) => form.title), (n) => {
    const { title, key, language, note } = forms[chosenForm = n];
    const isUnchanged = n > 1 && texts[key] === texts[forms[n - 1].key];
    refill(body, html("p.hint", isUnchanged ? `The same as under ${forms[n - 1].title}.` : note),
      isShared && html("p.hint", `Kernel ${listing.kernel} runs the same code, and these are its names.`),
      language ? codeBlock(texts[key], language, title) : bufferTable(listing.buffers));
  });
  tabs.choose(chosenForm);
  return [tabs, body];
}

function bufferTable(buffers) {
  const row = ({ name, role, type, bytes, typeBefore, bytesBefore }) => {
    const shrank = bytes !== bytesBefore;
    return html("tr",
      html("td", html("code", name), html("small", role)),
      html("td", html("code", type), shrank && html("small", "was ", html("code", typeBefore))),
      html("td.number", formatBytes(bytes), shrank && html("small", `was ${formatBytes(bytesBefore)}`)));
  };
  return html("table.buffers", html("tbody", buffers.map(row)));
}

function operationsOf({ operations }) {
  return operations.join(", ") || "copy";
}
