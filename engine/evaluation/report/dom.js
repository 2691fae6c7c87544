// Every element is made here. A string becomes a text node, and is never parsed as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A browser would break a model's name at each hyphen. Text in a box of its own breaks only if no line can hold it,
// so each word gets a box, and within it each piece up to = or /.
const boxed = (...children) => html("span", { class: "word" }, ...children);
const words = (text) =>
  text.split(/( )/).map((word) => (word.trim() ? boxed(...word.split(/(?<=[=/])/).map((piece) => boxed(piece))) : word));
for (const label of document.querySelectorAll("bdi")) label.replaceChildren(...words(label.textContent));

const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
