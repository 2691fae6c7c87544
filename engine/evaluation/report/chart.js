// Accuracy against compute or latency. It is drawn again at each width, so that its text keeps its size.
{
  const HEIGHT = 420, LEFT = 62, RIGHT = 18, TOP = 12, BOTTOM = 50, COLOURS = 8;
  // Their number has no factor in common with that of the colours, so 40 series differ in one or the other.
  const SHAPES = [
    "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
    "M-4.6-4.6h9.2v9.2h-9.2z",
    "M0-6.5l6.5 6.5-6.5 6.5-6.5-6.5z",
    "M0-6.5l6.3 11h-12.6z",
    "M0 6.5l6.3-11h-12.6z",
  ];
  const chart = byId("chart"), tip = html("div", { id: "tip", hidden: "" }), hidden = new Set();
  const against = () => (byId("cost")?.value === "latency" ? data.latency : data);
  const colour = (index) => `series-${index % COLOURS}`;
  const marker = (index) => svg("path", { class: "marker", d: SHAPES[index % SHAPES.length] });
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  const figure = (cost) => cost.toLocaleString("en", { maximumSignificantDigits: 3 });

  function symbol(index, line) {
    const attributes = { class: `symbol ${colour(index)}`, viewBox: "-12 -8 24 16", "aria-hidden": "true" };
    return svg("svg", attributes, line && svg("path", { class: "curve", d: "M-12 0h24" }), marker(index));
  }

  function logAxis(points, width) {
    const logs = points.map((point) => Math.log10(point.cost));
    const least = Math.min(...logs), most = Math.max(...logs);
    const margin = Math.max(0.07 * (most - least), (0.8 - (most - least)) / 2);
    const low = least - margin, high = most + margin, decade = (width - LEFT - RIGHT) / (high - low);
    const steps = decade > 600 ? [1, 1.5, 2, 3, 5, 7] : decade > 170 ? [1, 2, 5] : [1], ticks = [];
    for (let power = Math.floor(low); power <= high; power++) ticks.push(...steps.map((step) => step * 10 ** power));
    return {
      at: (cost) => LEFT + (Math.log10(cost) - low) * decade,
      ticks: ticks.filter((tick) => tick >= 10 ** low && tick <= 10 ** high),
    };
  }

  function percentAxis(points) {
    const least = 100 * Math.min(...points.map((point) => point.low));
    const most = 100 * Math.max(...points.map((point) => point.high));
    const step = [1, 2, 5, 10, 20].find((size) => (most - least) / size <= 8);
    const low = Math.min(Math.floor(least / step) * step, 100 - step);
    const high = Math.min(Math.max(Math.ceil(most / step) * step, low + step), 100);
    return {
      at: (share) => TOP + ((high - 100 * share) / (high - low)) * (HEIGHT - TOP - BOTTOM),
      ticks: Array.from({ length: (high - low) / step + 1 }, (_, index) => (low + index * step) / 100),
    };
  }

  function axes(x, y, width) {
    const floor = HEIGHT - BOTTOM, middle = (LEFT + width - RIGHT) / 2;
    return svg("g", { class: "axes" },
      ...x.ticks.flatMap((tick) => [
        svg("path", { d: `M${x.at(tick)} ${TOP}V${floor}` }),
        svg("text", { x: x.at(tick), y: floor + 19 }, figure(tick)),
      ]),
      ...y.ticks.flatMap((tick) => [
        svg("path", { d: `M${LEFT} ${y.at(tick)}H${width - RIGHT}` }),
        svg("text", { x: LEFT - 20, y: y.at(tick) + 4 }, `${Math.round(100 * tick)}%`),
      ]),
      svg("text", { class: "title", x: middle, y: HEIGHT - 6 }, `${against().axis.title} (log)`),
      svg("text", { class: "title", transform: `translate(12 ${(TOP + floor) / 2}) rotate(-90)` }, "Accuracy"),
    );
  }

  function dot(series, index, point, left, top) {
    const lines = [
      `${percent(point.value)} (${percent(point.low)} to ${percent(point.high)})`,
      `${figure(point.cost)} ${against().axis.unit} a problem`,
      `budget ${point.budget}${point.runs > 1 ? `, mean of ${point.runs} runs` : ""}`,
    ];
    const label = [series.label, ...lines].join("; ");
    const element = svg("g",
      { class: "point", transform: `translate(${left} ${top})`, tabindex: 0, role: "img", "aria-label": label },
      svg("circle", { class: "halo", r: 11 }), marker(index));
    const show = () => {
      tip.replaceChildren(html("b", {}, html("bdi", {}, ...words(series.label))),
        ...lines.map((line) => html("div", {}, line)));
      tip.hidden = false;
      const fits = left + 16 + tip.offsetWidth <= chart.clientWidth;
      tip.style.left = `${Math.max(0, fits ? left + 16 : left - 16 - tip.offsetWidth)}px`;
      tip.style.top = `${Math.max(0, top - tip.offsetHeight / 2)}px`;
    };
    for (const name of ["pointerenter", "focus"]) element.addEventListener(name, show);
    for (const name of ["pointerleave", "blur"]) element.addEventListener(name, () => (tip.hidden = true));
    return element;
  }

  let drawnAt = 0;
  function draw() {
    drawnAt = chart.clientWidth;
    const place = ({ label }) => data.series.findIndex((series) => series.label === label); // which sets its colour
    const shown = against().series.map((series) => [place(series), series])
      .filter(([index]) => index >= 0 && !hidden.has(index));
    const all = shown.flatMap(([, series]) => series.points), width = Math.max(drawnAt, 280);
    if (!all.length) return chart.replaceChildren(html("p", { class: "empty" }, "There is nothing to plot."));
    const x = logAxis(all, width), y = percentAxis(all);
    const lines = shown.map(([index, { points }]) => svg("g", { class: colour(index) },
      ...points.map(({ cost, low, high }) => {
        const left = x.at(cost);
        return svg("path", { class: "interval", d: `M${left - 4} ${y.at(low)}h8m-4 0V${y.at(high)}m-4 0h8` });
      }),
      points.length > 1 &&
        svg("polyline", { class: "curve", points: points.map((point) => [x.at(point.cost), y.at(point.value)]).join(" ") }),
    ));
    const dots = shown.map(([index, series]) => svg("g", { class: colour(index) },
      ...series.points.map((point) => dot(series, index, point, x.at(point.cost), y.at(point.value)))));
    tip.hidden = true;
    chart.replaceChildren(svg("svg", { width, height: HEIGHT }, axes(x, y, width), ...lines, ...dots), tip);
  }

  data.series.forEach((series, index) => {
    const button = html("button", { type: "button", "aria-pressed": true },
      symbol(index, series.points.length > 1), html("bdi", {}, ...words(series.label)));
    button.addEventListener("click", () => {
      if (!hidden.delete(index)) hidden.add(index);
      button.setAttribute("aria-pressed", !hidden.has(index));
      draw();
    });
    byId("legend").append(button);
  });
  for (const heading of document.querySelectorAll("[data-run]")) {
    const index = data.series.findIndex((series) => series.label === data.runs[heading.dataset.run].label);
    if (index >= 0) heading.prepend(symbol(index, false));
  }
  draw();
  byId("cost")?.addEventListener("change", draw);
  new ResizeObserver(() => chart.clientWidth !== drawnAt && draw()).observe(chart);
  addEventListener("keydown", (event) => event.key === "Escape" && (tip.hidden = true));
}
