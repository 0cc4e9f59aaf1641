"use strict";

// "ranks 0-7, 12" as [[0, 7], [12, 12]], or null if the text is no list of ranks.
function parseRanges(text) {
  const parts = text.replace(/ranks?/gi, " ").replace(/\s*[-–]\s*/g, "-").split(/[\s,]+/).filter(Boolean);
  const matches = parts.map((part) => /^(\d{1,15})(?:-(\d{1,15}))?$/.exec(part));
  if (matches.includes(null)) return null;
  return matches.map((match) => [Number(match[1]), Number(match[2] ?? match[1])]);
}

function intersect(left, right) {
  return left
    .flatMap(([first, last]) => right.map(([from, to]) => [Math.max(first, from), Math.min(last, to)]))
    .filter(([first, last]) => first <= last);
}

function nameRanks(ranges) {
  const parts = [...new Set(ranges.map(([first, last]) => (first === last ? `${first}` : `${first}-${last}`)))];
  const several = parts.length > 1 || parts[0].includes("-");
  return `rank${several ? "s" : ""} ${parts.slice(0, 4).join(", ")}${parts.length > 4 ? " and more" : ""}`;
}

const form = document.getElementById("filter");
const input = document.getElementById("rank");
const cards = [...document.querySelectorAll("article")];
const buttons = document.querySelectorAll("[data-select]");
const links = [...document.querySelectorAll('a[href^="#"]')];
const [world, sound] = [form.dataset.world, form.dataset.sound].map(parseRanges);

function mistake(wanted) {
  if (wanted === null) return "Type ranks or ranges, as in 0-7, 12.";
  const reversed = wanted.find(([first, last]) => first > last);
  if (reversed) return `${reversed[0]}-${reversed[1]} runs backwards. Type ${reversed[1]}-${reversed[0]}.`;
  if (wanted.length && !intersect(wanted, world).length) return notInJob(wanted);
  return "";
}

function notInJob(ranges) {
  return `The job has no ${nameRanks(ranges)}, only ${nameRanks(world)}.`;
}

// Where no finding is shown for a rank, that may also be because little or nothing is known of it.
function outcome(wanted) {
  const say = (ranges, sentence) => {
    const meant = intersect(wanted, ranges);
    return meant.length ? [sentence.replace("{}", nameRanks(meant))] : [];
  };
  const shown = cards.filter((card) => !card.hidden).length;
  const beyond = intersect(wanted, [[world[0][1] + 1, Infinity]]);
  return [
    ...(shown ? [`${shown} of ${cards.length} shown.`] : say(sound, "No finding on {}.")),
    ...[...form.querySelectorAll("data")].flatMap((doubt) => say(parseRanges(doubt.value), doubt.textContent)),
    ...(beyond.length ? [notInJob(beyond)] : []),
  ].join(" ");
}

function applyFilter() {
  const wanted = parseRanges(input.value);
  const problem = mistake(wanted);
  const filtering = !problem && wanted.length > 0;
  input.setAttribute("aria-invalid", Boolean(problem));
  for (const element of document.querySelectorAll("[data-ranks]")) {
    element.hidden = filtering && !intersect(wanted, parseRanges(element.dataset.ranks)).length;
  }
  for (const button of buttons) button.setAttribute("aria-pressed", button.dataset.select === input.value);
  document.getElementById("shown").textContent = filtering ? outcome(wanted) : problem;
}

// Hiding findings shortens the page and the answer may take a line more. Either would move the control.
function filterInPlace(control) {
  const top = control.getBoundingClientRect().top;
  document.body.style.minHeight = `${document.documentElement.scrollHeight + innerHeight}px`;
  applyFilter();
  scrollBy(0, control.getBoundingClientRect().top - top);
  document.body.style.minHeight = `${scrollY + innerHeight}px`;
}

// A notebook's frame and a page served over plain HTTP have no clipboard API, only the older command.
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}

// A browser breaks a long path or name at any letter, unless it is offered places between the parts.
for (const element of document.querySelectorAll("main *")) {
  for (const text of [...element.childNodes].filter((node) => /\S{16}/.test(node.data))) {
    const parts = text.data.split(/(?<=[^\s/._][/._(=])(?=[a-z])/i);
    text.replaceWith(...parts.flatMap((part) => [document.createElement("wbr"), part]).slice(1));
  }
}

form.hidden = cards.length === 0;
form.addEventListener("submit", (event) => event.preventDefault());
input.addEventListener("input", () => filterInPlace(input));
for (const button of buttons) {
  button.addEventListener("click", () => {
    input.value = input.value === button.dataset.select ? "" : button.dataset.select;
    filterInPlace(button);
  });
}
for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    button.textContent = (await copy(button.dataset.copy)) ? "Copied" : "Failed";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}
for (const [index, link] of links.entries()) {
  link.addEventListener("click", (event) => {
    if (location.protocol !== "about:") return history.replaceState({ link: index }, "");
    // In a notebook's frame, a link to a fragment would load the notebook's own address.
    event.preventDefault();
    const card = document.querySelector(link.getAttribute("href"));
    card.scrollIntoView();
    card.focus();
  });
}
// After Back, a browser restores the scroll position but not the focus.
addEventListener("hashchange", () => links[history.state?.link]?.focus({ preventScroll: true }));
// After a reload or Back, a browser refills the input only now.
addEventListener("pageshow", applyFilter);
applyFilter();
