// Builds elements. Strings only ever become text nodes or attribute values.

function make(name, attributes, ...children) {
  const element = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key, value);
    else if (value !== null && value !== undefined) element.setAttribute(key, value);
  }
  fill(element, ...children);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
}

const byId = (id) => document.getElementById(id);
const number = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const distinct = (items) => [...new Set(items)];
const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);

function roughly(value) {
  if (value >= 1e5) return value.toExponential(1);
  return value >= 100 ? number(Math.round(value)) : String(Number(value.toPrecision(3)));
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Only one page of a long list is in the document, whatever the size of the report.
// It opens at the item that `isChosen`. `empty` says why there is none.
function paged(items, { size, noun, draw, isChosen, empty }) {
  if (!items.length) return empty;
  const body = make("div", { class: "scroll" });
  const label = make("span", {});
  const previous = make("button", { click: () => turnTo(start - size) }, "Previous");
  const next = make("button", { click: () => turnTo(start + size) }, "Next");
  let start = 0;

  function turnTo(first) {
    start = first;
    const end = Math.min(start + size, items.length);
    const range = items.length > size ? `${number(start + 1)} to ${number(end)} of ` : "";
    label.textContent = range + counted(items.length, noun);
    previous.hidden = next.hidden = items.length <= size;
    previous.disabled = start === 0;
    next.disabled = end === items.length;
    fill(body, draw(items.slice(start, end)));
    body.scrollTop = 0;
  }

  turnTo(size * Math.floor(Math.max(0, items.findIndex(isChosen)) / size));
  return [body, make("div", { class: "bar pager" }, label, previous, next)];
}
