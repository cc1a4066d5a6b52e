// Line and stacked charts on uPlot. All of them share one range of steps and one cursor.

const CHART_HEIGHT = 124;
const ALL_STEPS = (() => {
  const steps = RUNS.flatMap((run) => Object.values(run.curves).flatMap(([x]) => [x[0], x.at(-1)]));
  const [first, last] = steps.length ? [lowest(steps), highest(steps)] : [0, 1];
  return first === last ? [first - 1, last + 1] : [first, last];
})();

const charts = {
  plots: new Map(),
  zoom: null,
  onZoom: (range) => {},
  onStep: (step) => {},

  zoomTo(range) {
    this.zoom = range;
    const [min, max] = range ?? ALL_STEPS;
    for (const plot of this.plots.values()) plot.setScale("x", { min, max });
    byId("unzoom").hidden = !range;
  },

  clear() {
    for (const plot of this.plots.values()) plot.destroy();
    this.plots.clear();
    resizer.disconnect();
  },
};

// A chart is drawn when its box first has a width, so those in a closed section cost nothing.
const resizer = new ResizeObserver((entries) => {
  for (const { target: box, contentRect } of entries) {
    if (!contentRect.width) continue;
    const size = { width: Math.floor(contentRect.width), height: CHART_HEIGHT };
    if (charts.plots.has(box)) charts.plots.get(box).setSize(size);
    else charts.plots.set(box, box.draw(size));
  }
});

const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** An exponential moving average that does not start from 0. */
function smooth(values, weight) {
  let total = 0;
  let mass = 0;
  return values.map((value) => (total = total * weight + value) / (mass = mass * weight + 1));
}

/** Each line is {label, colour, curve: [steps, values], style}, where the style may be "dots". */
function lineChart(lines) {
  const weight = byId("smoothing").valueAsNumber;
  const series = [];
  const tables = [];
  for (const { colour, curve, style } of lines) {
    const stroke = cssValue(colour);
    const points = { show: style === "dots" || curve[0].length === 1, size: 6, width: 1.5, stroke, fill: cssValue("--card") };
    if (weight && !style) {
      series.push({ stroke: `${stroke}38`, width: 1 });
      tables.push(curve);
    }
    series.push({ stroke, points, width: style ? 1 : 1.75, dash: style ? [4, 4] : [] });
    tables.push(weight && !style ? [curve[0], smooth(curve[1], weight)] : curve);
  }
  return chart(uPlot.join(tables), series, lines);
}

/** The lines must share their steps. */
function stackedChart(lines) {
  const steps = lines[0].curve[0];
  let top = steps.map(() => 0);
  const tops = lines.map(({ curve }) => (top = top.map((below, i) => below + curve[1][i])));
  const few = steps.length <= 100;
  const paths = few ? uPlot.paths.bars({ size: [0.85, 80] }) : uPlot.paths.stepped({ align: -1 });
  const margin = few ? Math.max(1, (steps[1] ?? 0) - steps[0]) / 2 : 0;
  const series = lines.map(({ colour }) => ({ fill: cssValue(colour), width: 0, paths }));
  return chart([steps, ...tops.reverse()], series.reverse(), lines, { fromZero: true, margin });
}

/** `margin` is the room, in steps, that bars need at either end. */
function chart(data, series, lines, { fromZero = false, margin = 0 } = {}) {
  const axis = {
    stroke: cssValue("--muted"),
    font: `11px ${cssValue("--sans")}`,
    grid: { stroke: cssValue("--grid"), width: 1 },
    ticks: { show: false },
    gap: 4,
  };
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
  const labelWidth = (plot, labels) => Math.max(30, 8 + 6.6 * highest((labels ?? []).map((label) => label.length)));
  const yRange = (plot, min, max) => (!min && !max ? [0, 1] : uPlot.rangeNum(fromZero ? 0 : min, max, 0.08, true));
  const tip = el("div.tip", { hidden: true });
  const box = el("div.plot", tip);
  box.draw = (size) => {
    const [min, max] = charts.zoom ?? ALL_STEPS;
    const options = {
      ...size,
      padding: [8, 12, 0, 0],
      legend: { show: false },
      scales: { x: { time: false, min, max, range: (plot, first, last) => [first - margin, last + margin] }, y: { range: yRange } },
      axes: [
        { ...axis, size: 20, space: 44, incrs: wholeSteps, grid: { show: false } },
        { ...axis, size: labelWidth, space: 24, values: (plot, ticks) => tickLabels(ticks) },
      ],
      series: [{}, ...series.map((one) => ({ spanGaps: true, points: { show: false }, ...one }))],
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: "steps", filters: { pub: (event) => event === "mousemove" || event === "mouseleave" } },
        drag: { setScale: false, dist: 6 },
        bind: { dblclick: () => () => charts.onZoom(null) },
      },
      hooks: { setCursor: [(plot) => showTip(plot, tip, lines)], setSelect: [zoomToSelection] },
    };
    const plot = new uPlot(options, data, box);
    let pressedAt = 0;
    plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
    plot.over.addEventListener("click", (event) => {
      if (Math.abs(event.clientX - pressedAt) < 6) charts.onStep(plot.posToVal(event.offsetX, "x"));
    });
    return plot;
  };
  resizer.observe(box);
  return box;
}

/** With as few digits as tell them apart. */
function tickLabels(ticks) {
  for (let digits = 3; ; digits++) {
    const labels = ticks.map((tick) => number(tick, digits));
    if (digits > 6 || distinct(labels).length === labels.length) return labels;
  }
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  const [first, last] = [Math.round(plot.posToVal(left, "x")), Math.round(plot.posToVal(left + width, "x"))];
  plot.setSelect({ width: 0, height: 0 }, false);
  if (last > first) charts.onZoom([first, last]);
}

function showTip(plot, tip, lines) {
  const { idx, left } = plot.cursor;
  tip.hidden = idx == null || !plot.over.matches(":hover");
  if (tip.hidden) return;
  const step = plot.data[0][idx];
  const rows = lines.map(({ label, colour, curve: [steps, values], style }) => {
    const place = steps.findLastIndex((other) => other <= step);
    if (place < 0 || (step > steps.at(-1) && !style)) return null;
    const earlier = steps[place] !== step && ` at ${steps[place]}`;
    return el("div", swatch(colour, style && `.${style}`), el("span", label, earlier), el("b", number(values[place], 4)));
  });
  fill(tip, el("strong", `Step ${step}`), rows);
  tip.classList.toggle("left", left < plot.over.clientWidth / 2);
}
