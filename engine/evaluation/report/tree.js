// Draws one tree from left to right: a column for each depth, and a row for each path.
const STOPS = {
  separator: ["", "It reached the step separator."],
  step_limit: ["step limit", "It reached prompt.max_step_tokens, and the solution can go on."],
  answer: ["answer", "It gave the final answer."],
  end_of_text: ["end of text", "The model ended its text."],
  stop_string: ["stop string", "It reached one of prompt.stop."],
  empty: ["empty", "The model wrote nothing."],
  depth_limit: ["depth limit", "The solution reached prompt.max_steps, unfinished."],
  length_limit: ["length limit", "The solution reached prompt.max_tokens or the context's end, unfinished."],
  budget: ["budget", "The budget ran out."],
};

// The pages that a node fills. A partly filled one counts for the children that copy it, unless there are none.
function pagesOf(node, nodes, size) {
  const start = node.parent === null ? 0 : nodes[node.parent].end;
  const leaf = !node.cut && !nodes.some((other) => nodes[other.parent] === node);
  return (leaf ? Math.ceil : Math.floor)(node.end / size) - Math.floor(start / size);
}

function pageMarks(node, pages, most) {
  const mark = () => html("i", { class: node.paths > 1 ? "page shared" : "page" });
  const marks = pages > most ? [mark(), `×${pages}`] : Array.from({ length: pages }, mark);
  return html("span", { class: "pages" }, ...marks);
}

function scoreMark(score) {
  const level = html("i", {});
  level.style.width = `${100 * score}%`;
  return html("span", { class: "score" }, html("i", { class: "meter" }, level), score.toFixed(2));
}

function drawTree(container, nodes, pageSize, onSelect) {
  const ROOT = 96, HEIGHT = 62, GAP = 30, ROW = HEIGHT + 8;
  const places = [];
  let rows = 0;
  nodes.forEach((node, index) => { // in path order, so a first child comes straight after its parent
    if (index && node.parent !== index - 1) rows++;
    places.push({ depth: index ? places[node.parent].depth + 1 : 0, row: rows });
  });
  const depth = Math.max(1, ...places.map((place) => place.depth));
  const width = Math.max(186, Math.min(330, Math.floor((container.parentNode.clientWidth - ROOT - 12) / depth) - GAP));
  const right = (place) => ROOT + place.depth * (width + GAP);
  const size = { width: right({ depth }), height: rows * ROW + HEIGHT };

  function edge(index) {
    const node = nodes[index], from = places[node.parent], to = places[index];
    const top = from.row * ROW + HEIGHT / 2, drop = (to.row - from.row) * ROW, run = GAP / 2 - 7;
    return svg("path", {
      class: node.chosen ? "chosen" : node.pruned ? "pruned" : "",
      d: `M${right(from)} ${top}${drop ? `h${run}q7 0 7 7v${drop - 14}q0 7 7 7h${run}` : `h${GAP}`}`,
      "stroke-width": Math.min(6, 1.5 + Math.log2(node.paths)),
    });
  }

  function card(node, index) {
    const kind = ["step", index ? "" : "root", node.chosen ? "chosen" : "", node.pruned ? "pruned" : ""];
    const tag = [node.thought && "thought", index && (STOPS[node.stop]?.[0] ?? node.stop), node.pruned && "pruned", node.cut && `+${node.cut} left out`];
    const element = html("button", { type: "button", class: kind.join(" ").trim(), tabindex: -1 },
      html("span", { class: "text" }, index ? node.text.trim() || "(no text)" : `Prompt\n${count(node.tokens, "token")}`),
      html("span", { class: "facts" },
        index > 0 && node.score !== null && scoreMark(node.score),
        pageSize && pageMarks(node, pagesOf(node, nodes, pageSize), 4),
        "correct" in node && html("b", { class: node.correct ? "better" : "worse" }, node.correct ? "✓ right" : "✗ wrong"),
        html("span", { class: "tag" }, tag.filter(Boolean).join(", "))));
    const own = index ? width : ROOT;
    const box = { left: right(places[index]) - own, top: places[index].row * ROW, width: own, height: HEIGHT };
    for (const [name, pixels] of Object.entries(box)) element.style[name] = `${pixels}px`;
    element.addEventListener("focus", () => select(index));
    element.addEventListener("click", () => element.focus()); // Safari does not focus a button that is clicked
    element.addEventListener("keydown", (event) => move(event, index));
    return element;
  }

  function move(event, index) {
    const sameDepth = (other) => places[other].depth === places[index].depth, all = [...nodes.keys()];
    const children = all.filter((other) => nodes[other].parent === index);
    const targets = {
      ArrowLeft: nodes[index].parent,
      ArrowRight: children.find((child) => nodes[child].chosen) ?? children[0],
      ArrowUp: all.slice(0, index).findLast(sameDepth),
      ArrowDown: all.slice(index + 1).find(sameDepth),
      Home: 0,
    };
    if (!(event.key in targets) || event.altKey || event.metaKey) return;
    event.preventDefault();
    cards[targets[event.key]]?.focus();
  }

  function select(index) { // the tree is one stop for the Tab key
    cards.forEach((element, other) => {
      element.tabIndex = other === index ? 0 : -1;
      element.setAttribute("aria-current", other === index);
    });
    onSelect(index);
  }

  const cards = nodes.map(card), last = nodes.findLastIndex((node) => node.chosen);
  const order = [...nodes.keys()].slice(1).sort((a, b) => nodes[a].chosen - nodes[b].chosen); // the chosen path on top
  container.replaceChildren(svg("svg", { ...size, "aria-hidden": "true" }, ...order.map(edge)), ...cards);
  select(last);
  container.parentNode.scrollTo(0, cards[last].offsetTop + ROW + 20 - container.parentNode.clientHeight);
}
