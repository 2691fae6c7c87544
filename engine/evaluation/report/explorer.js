// Chooses a run and a problem, and describes its search and the selected step.
{
  const runs = byId("run"), verdicts = byId("verdict"), problems = byId("problem");
  const chip = (text, kind = "") => html("span", { class: `chip ${kind}` }, text);
  const short = (text) => (text.length > 110 ? `${[...text].slice(0, 110).join("")}…` : text);
  const branches = (tree) => tree.nodes[0].paths > 1;
  const fault = (tree) => tree.error ? "failed" : !tree.finished ? "unfinished" : tree.predicted === null ? "unanswered" : "wrong";
  let wanted = null; // the id of the problem to stay on when the run changes

  function listProblems() {
    const run = data.runs[runs.value];
    const trees = [...run.trees.entries()].filter(([, tree]) => ["", String(tree.correct)].includes(verdicts.value));
    problems.replaceChildren(...trees.map(([index, tree]) =>
      html("option", { value: index }, short(`${tree.correct ? "✓" : "✗"} ${tree.id}: ${tree.question}`))));
    const same = trees.findIndex(([, tree]) => tree.id === wanted);
    problems.selectedIndex = same >= 0 ? same : Math.max(0, trees.findIndex(([, tree]) => branches(tree)));
    problems.disabled = byId("search").hidden = !trees.length;
    byId("sampled").textContent =
      `This report has the trees of ${run.trees.length} of this run's ${count(run.problems, "problem")}.` +
      (run.trees.length && !trees.length ? " None of them matches." : "");
    if (trees.length) showProblem();
  }

  function showProblem() {
    const run = data.runs[runs.value], tree = run.trees[problems.value], missing = tree.steps + 1 - tree.nodes.length;
    wanted = tree.id;
    byId("question").textContent = tree.question;
    byId("thought").hidden = byId("reply").hidden = tree.reasoning === undefined;
    byId("reasoning").textContent = tree.reasoning ?? "";
    byId("reply").textContent = tree.response ?? "";
    byId("outcome").replaceChildren(...[
      chip(tree.correct ? "✓ right" : `✗ ${fault(tree)}`, tree.correct ? "better" : "worse"),
      chip(`answered ${tree.predicted ?? "nothing"}`),
      chip(`expected ${tree.answer}`),
      chip(`${count(tree.steps, "step")}, ${number(tree.pruned)} pruned`),
      chip(count(tree.generated_tokens, "token")),
      tree.pages && chip(`${count(tree.pages.shared, "page")}; ${number(tree.pages.unshared)} with no sharing`),
      missing && chip(`${count(missing, "step")} left out of this report`, "worse"),
      tree.error && chip(tree.error, "worse"),
    ].filter(Boolean));
    drawTree(byId("tree"), tree.nodes, run.page_size, (index) => describe(tree, index, run.page_size));
  }

  function describe({ nodes, question }, index, pageSize) {
    const node = nodes[index], path = [];
    for (let step = node; step; step = nodes[step.parent]) path.unshift(step);
    const pages = pageSize ? path.map((step) => pagesOf(step, nodes, pageSize)) : [];
    const total = (list) => list.reduce((sum, each) => sum + each, 0);
    const shared = total(pages.filter((_, place) => path[place].paths > 1));
    const facts = {
      Step: index ? String(path.length - 1) : "The prompt",
      Tokens: number(node.tokens),
      Score: index && (node.score === null ? "None" : node.score.toFixed(3)),
      Stop: index && (STOPS[node.stop]?.[1] ?? node.stop),
      "Asked for its answer": node.cue,
      Status: index && (node.chosen ? "On the chosen path" : node.pruned ? "Pruned" : "Kept, and not chosen"),
      Paths: `${number(node.paths)} of ${number(nodes[0].paths)} pass through it`,
      Pages: pageSize
        ? `${total(pages)} up to here, ${shared} of them shared. A page is ${count(pageSize, "token")}.`
        : "This run has no page size.",
    };
    const steps = path.slice(1).map((step) =>
      html("li", {}, html("div", {}, html("span", { class: "text" }, step.text.trim()), step.score !== null && scoreMark(step.score))));
    byId("detail").replaceChildren(
      index ? html("ol", {}, ...steps) : html("p", { class: "text" }, question),
      html("dl", {}, ...Object.entries(facts).filter(([, text]) => text)
        .flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)])),
    );
  }

  runs.append(...data.runs.map((run, index) => html("option", { value: index }, `${run.label} (${run.settings})`)));
  const branching = data.runs.findLastIndex((run) => run.trees.some(branches)); // baselines come first
  runs.selectedIndex = branching >= 0 ? branching : data.runs.length - 1;
  runs.addEventListener("change", listProblems);
  verdicts.addEventListener("change", listProblems);
  problems.addEventListener("change", showProblem);
  listProblems();
}
