// Users' text only ever becomes `textContent` or a value, never markup.
"use strict";

const $ = (id) => document.getElementById(id);
const say = (text) => ($("message").textContent = text);
addEventListener("error", (error) => say(`This page failed: ${error.message}`));

const { events, key, title } = REVIEW;
const audio = $("audio");
const labels = [...new Set(events.flatMap((event) => labelsOf(event.label)))].sort();
// A browser may give all pages on disk one storage. An item for each mark lets two tabs share it.
const item = (name) => `ivtorch-review ${key} ${name}`;
const storedMarks = () => events.map((_, number) => JSON.parse(localStorage.getItem(item(number))));
const ORDERS = {
  useful: () => 0,
  best: (a, b) => b.score - a.score,
  time: (a, b) => a.name.localeCompare(b.name, "en", { numeric: true }) || a.onset - b.onset,
};

let marks = storedMarks();
let order = [];
let current = 0;
let slow = false;

function element(tag, text = "", className = "", style = {}) {
  const made = Object.assign(document.createElement(tag), { textContent: text, className });
  Object.assign(made.style, style);
  return made;
}

function clock(seconds, digits) {
  const rounded = Number(seconds.toFixed(digits));
  const rest = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  const minutes = Math.floor(rounded / 60);
  if (minutes < 60) return `${minutes}:${rest}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${rest}`;
}

function verdict(number) {
  const mark = marks[number];
  if (!Array.isArray(mark)) return mark ?? "";
  if (!mark.length) return "wrong";
  return mark.join(";") === events[number].label ? "right" : "relabelled";
}

function showVerdict(where, number) {
  where.className = verdict(number);
  where.textContent = where.className === "relabelled" ? `→ ${marks[number].join("; ")}` : where.className;
}

function showProgress() {
  const verdicts = marks.map((_, number) => verdict(number)).filter(Boolean);
  const counts = ["right", "wrong", "relabelled", "unsure"].map(
    (kind) => `${verdicts.filter((x) => x === kind).length} ${kind}`,
  );
  $("progress").textContent = `${verdicts.length} of ${events.length} marked: ${counts.join(", ")}`;
}

function drawOverlay(event) {
  const { first, last, hertz, power } = event;
  const share = (seconds) => Math.min(1, Math.max(0, (seconds - first) / (last - first)));
  const across = (start, end) => ({ left: `${100 * share(start)}%`, right: `${100 - 100 * share(end)}%` });
  const parts = [element("div", "", "judged", across(event.start, event.end))];
  const near = events.filter((x) => x !== event && x.path === event.path && x.onset < last && x.offset > first);
  const lanes = [...new Set(near.map((x) => x.label))];
  for (const other of near) {
    const top = `${0.2 + 1.5 * lanes.indexOf(other.label)}em`;
    parts.push(element("div", other.label, "neighbour", { ...across(other.onset, other.offset), top }));
  }
  for (const height of [0, 0.25, 0.5, 0.75, 1]) {
    const text = `${Number(((hertz * height ** power) / 1000).toPrecision(3))} kHz`;
    parts.push(element("div", text, "hertz", { bottom: `${100 * height}%` }));
  }
  const step = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10].find((x) => (last - first) / x <= 8);
  for (let tick = Math.ceil(first / step); tick * step <= last; tick++) {
    const text = clock(tick * step, step < 0.1 ? 2 : step < 1 ? 1 : 0);
    parts.push(element("div", text, "seconds", { left: `${100 * share(tick * step)}%` }));
  }
  $("overlay").replaceChildren(...parts);
}

// A browser refuses to play before the first key or click, and when the next event interrupts.
const play = () => audio.play().catch(() => {});

function loadAudio() {
  const event = events[current];
  audio.src = `review_files/${current}${slow ? "-slow" : ""}.flac`;
  $("remark").textContent = [
    slow ? `It plays ${event.slowdown} times slower and lower.` : "",
    event.offset > event.end + 0.01 ? "Only the part between the white lines will be saved." : "",
  ].join(" ");
}

function show(number) {
  rows[current].removeAttribute("aria-current");
  const event = events[(current = number)];
  rows[number].setAttribute("aria-current", "true");
  rows[number].scrollIntoView({ block: "nearest" });
  $("label").textContent = event.label;
  showVerdict($("verdict"), number);
  const times = `${clock(event.onset, 2)} to ${clock(event.offset, 2)}`;
  $("place").textContent = `${event.name}, ${times}, score ${event.score.toFixed(2)}`;
  $("spectrogram").src = `review_files/${number}.jpg`;
  $("speed").hidden = event.slowdown === 1;
  slow = event.high;
  drawOverlay(event);
  loadAudio();
}

function move(by) {
  const number = order[order.indexOf(current) + by];
  if (number === undefined) return;
  show(number);
  play();
}

function setMark(mark) {
  localStorage.setItem(item(current), JSON.stringify(mark));
  marks[current] = mark;
  for (const where of [rows[current].lastChild, $("verdict")]) showVerdict(where, current);
  showProgress();
  say(marks.every(Boolean) ? "Every event is marked. Save the table to train with it." : "");
  if (mark) move(1);
}

function arrange() {
  const compare = ORDERS[$("order").value];
  order = [...events.keys()].sort((a, b) => compare(events[a], events[b]));
  $("list").replaceChildren(...order.map((number) => rows[number]));
  show(order.find((number) => !marks[number]) ?? order[0]);
}

function showMarks() {
  rows.forEach((row, number) => showVerdict(row.lastChild, number));
  showVerdict($("verdict"), current);
  showProgress();
}

function save() {
  const lines = tableLines(events, marks);
  if (lines.length === 1) return say("Nothing to save yet: mark an event, and any that overlap it.");
  // A lone surrogate stands for a byte of a file name that is not UTF-8.
  const parts = lines.join("").split(/([\udc80-\udcff])/u);
  const bytes = parts.map((part, number) => (number % 2 ? Uint8Array.of(part.charCodeAt(0)) : part));
  const href = URL.createObjectURL(new Blob(bytes, { type: "text/csv" }));
  const download = `${title}-reviewed.csv`;
  Object.assign(element("a"), { href, download }).click();
  say(`Excerpts in ${download}: ${lines.length - 1}. Give it to ivtorch train beside your first data.`);
}

const rows = events.map((event, number) => {
  const row = element("li");
  row.append(element("span", event.label), element("span", event.score.toFixed(2)), element("span"));
  row.onclick = () => {
    show(number);
    play();
  };
  return row;
});

const ACTIONS = {
  right: [["y"], () => setMark(labelsOf(events[current].label))],
  wrong: [["n"], () => setMark([])],
  unsure: [["u"], () => setMark("unsure")],
  clear: [["backspace", "delete"], () => setMark(null)],
  previous: [["arrowup", "arrowleft"], () => move(-1)],
  next: [["arrowdown", "arrowright"], () => move(1)],
  play: [[" "], () => (audio.paused ? play() : audio.pause())],
  speed: [["s"], () => {
    slow = !slow && events[current].slowdown > 1;
    loadAudio();
    play();
  }],
  typed: [["l"], () => $("typed").focus()],
  save: [["d"], save],
};
const keys = new Map();
for (const [id, [names, action]] of Object.entries(ACTIONS)) {
  $(id).onclick = action;
  for (const name of names) keys.set(name, action);
}
labels.slice(0, 9).forEach((label, number) => {
  const button = element("button", `${label} `);
  button.append(element("kbd", number + 1));
  keys.set(`${number + 1}`, (button.onclick = () => setMark([label])));
  $("labels").append(button);
});
$("known").append(...labels.map((label) => new Option(label)));

$("relabel").onsubmit = (submission) => {
  submission.preventDefault();
  // `train` refuses two labels that differ only in case or spacing.
  const plain = (label) => label.normalize().toLowerCase().replace(/\s+/g, " ");
  const known = [...labels, ...marks.filter(Array.isArray).flat()];
  const typed = labelsOf($("typed").value).map((x) => known.find((y) => plain(x) === plain(y)) ?? x);
  $("typed").value = "";
  $("typed").blur();
  if (typed.length) setMark(typed);
};

addEventListener("keydown", (press) => {
  if (press.target.matches("input, select")) return press.key === "Escape" ? press.target.blur() : undefined;
  const action = keys.get(press.key.toLowerCase());
  if (!action || press.ctrlKey || press.metaKey || press.altKey) return;
  press.preventDefault();
  // A key that is held down must not mark events that nobody heard.
  if (!press.repeat || press.key.startsWith("Arrow")) action();
});

addEventListener("storage", () => {
  marks = storedMarks();
  showMarks();
});

$("order").onchange = () => {
  localStorage.setItem(item("order"), $("order").value);
  $("order").blur();
  arrange();
};

$("figure").onclick = (click) => {
  audio.currentTime = (audio.duration || 0) * (click.offsetX / $("figure").clientWidth);
  play();
};

function followAudio() {
  $("playhead").style.left = `${(100 * audio.currentTime) / audio.duration || 0}%`;
  if (!audio.paused) requestAnimationFrame(followAudio);
}
audio.onplay = audio.onemptied = followAudio;
audio.onerror = () => say("The sound cannot be played. Keep review_files beside this page.");

document.title = $("title").textContent = `Review of ${title}`;
$("order").value = localStorage.getItem(item("order")) ?? "useful";
showMarks();
arrange();
