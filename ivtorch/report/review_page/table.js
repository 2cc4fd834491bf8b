// From marks to the table that `train` reads.
// A mark is the labels that sound in an event, none for a wrong one. Anything else is no knowledge.
"use strict";

// Seconds. What is left between the edges of overlapping events may be too brief to learn from.
const LEAST_PIECE = 0.14;

const labelsOf = (text) => text.split(";").map((label) => label.trim()).filter(Boolean);

// One recording's stretches whose labels are all known.
function excerpts(events, marks) {
  const spans = events.flatMap((event, number) => {
    const claimed = labelsOf(event.label);
    const heard = Array.isArray(marks[number]) ? marks[number] : null;
    const judged = { start: event.start, end: event.end, claimed, heard };
    // Of a long event, only the beginning was played.
    const rest = { start: event.end, end: event.offset, claimed, heard: null };
    return rest.end > rest.start ? [judged, rest] : [judged];
  });
  const edges = [...new Set(spans.flatMap((x) => [x.start, x.end]))].sort((a, b) => a - b);
  const pieces = [];
  edges.slice(1).forEach((end, number) => {
    const start = edges[number];
    const over = spans.filter((x) => x.start <= start && end <= x.end);
    const marked = over.filter((x) => x.heard);
    const labels = [...new Set(marked.flatMap((x) => x.heard))].sort();
    // An event that nobody judged may be real, and an excerpt without its label would deny that.
    const open = over.some((x) => !x.heard && x.claimed.some((label) => !labels.includes(label)));
    if (open || !marked.length) return;
    const text = labels.join(";");
    const before = pieces.at(-1);
    // Sounds that merely touch stay apart.
    if (before?.end === start && before.text === text && marked.some((x) => x.start < start)) {
      before.end = end;
    } else {
      pieces.push({ start, end, text, marked });
    }
  });
  return pieces.filter(
    ({ start, end, marked }) =>
      end - start >= LEAST_PIECE || marked.some((x) => x.start === start && x.end === end),
  );
}

// A spreadsheet would run text that begins like a formula; `train` removes the apostrophe.
const cell = (text) => `"${text.replace(/^[-=+@]/, "'$&").replaceAll('"', '""')}"`;

// The lines of the table, the header first.
function tableLines(events, marks) {
  const lines = ["path,clip_start,clip_end,labels,group\n"];
  for (const path of new Set(events.filter((_, number) => marks[number]).map((x) => x.path))) {
    const numbers = [...events.keys()].filter((number) => events[number].path === path);
    const own = numbers.map((number) => events[number]);
    for (const { start, end, text } of excerpts(own, numbers.map((number) => marks[number]))) {
      // The last semicolon says that a comma or a bracket is part of a label.
      const labels = /[,[({]/.test(text) ? `${text};` : text;
      lines.push(`${cell(path)},${start},${end},${cell(labels)},${cell(own[0].group)}\n`);
    }
  }
  return lines;
}
