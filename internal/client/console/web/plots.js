import {h} from './dom.js';
import {clock} from './format.js';

// Nodes are asked at least once a minute, so only a longer silence is a gap in a line.
const sampleInterval = 60;

// timeAxis begins at the first point, if the history is younger than the frame.
export function timeAxis(frame, points = []) {
  const first = Math.min(points[0]?.at ?? frame.to, frame.to - 5 * frame.step);
  return {from: Math.max(frame.from, first), to: frame.to, step: frame.step};
}

const across = (axis, at) => Math.min(Math.max((at - axis.from) / (axis.to - axis.from), 0), 1) * 100;
const middle = (axis, point) => Math.min(point.at + axis.step / 2, axis.to);

// runs splits the points that have a value wherever there is a gap.
function runs(axis, points, valueOf) {
  const all = [];
  let last = -Infinity;
  for (const point of points) {
    if (valueOf(point) === undefined) continue;
    if (point.at - last > 1.5 * Math.max(axis.step, sampleInterval)) all.push([]);
    all.at(-1).push(point);
    last = point.at;
  }
  return all;
}

function drawing(axis, points, lines, top) {
  const paths = lines.map(line => runs(axis, points, line.of).map(run => {
    const places = run.map(point => [across(axis, middle(axis, point)), 100 - 100 * line.of(point) / top]);
    const d = 'M' + [places[0], ...places].map(place => place.map(n => n.toFixed(2))).join('L');
    if (line.quiet && !run.some(line.of)) return null;
    return [
      line.fill && h(`path.area.${line.colour}`, {d: `${d}V100H${places[0][0].toFixed(2)}Z`}),
      h(`path.line.${line.colour}.${run.length === 1 ? 'dot' : ''}`, {d}),
    ];
  }));
  return h('svg', {viewBox: '0 0 100 100', preserveAspectRatio: 'none', 'aria-hidden': 'true'}, paths);
}

const highest = (points, lines) => Math.max(0, ...lines.flatMap(line => points.map(point => line.of(point) ?? 0)));

// These are the lines that a point has. A quiet one is not drawn while it stays at zero.
export const lines = {
  requests: {name: 'all', of: p => p.requests ?? 0, colour: 'sea', fill: true},
  failures: {name: 'failed', of: p => p.failures ?? 0, colour: 'bad', fill: true, quiet: true},
  p95: {name: '95 in 100', of: p => p.p95, colour: 'sand'},
  median: {name: 'half', of: p => p.median, colour: 'sea'},
  cpu: {name: 'average', of: p => p.cpu ?? 0, colour: 'sea', fill: true},
  memory: {name: 'most', of: p => p.memory ?? 0, colour: 'plum', fill: true},
  disk: {name: 'most', of: p => p.disk ?? 0, colour: 'plum', fill: true},
};

export function sparkline(frame, points = [], shown) {
  const top = highest(points, shown);
  return frame && points.length > 1 && top > 0 && h('span.spark', {}, drawing(timeAxis(frame, points), points, shown, top * 1.1));
}

// roundUp returns the next round number, in powers of 1024 for bytes.
function roundUp(value, binary) {
  const unit = binary ? 1024 ** Math.floor(Math.log2(value) / 10) : 1;
  const power = 10 ** Math.floor(Math.log10(value / unit));
  return unit * power * [1, 1.5, 2, 3, 4, 6, 8, 10].find(step => step * power * unit >= value);
}

// nearest returns the index of the point that is closest to a time.
export function nearest(points, at) {
  return points.reduce((best, point, i) => Math.abs(point.at - at) < Math.abs(points[best].at - at) ? i : best, 0);
}

function rolloutMarks(axis, rollouts) {
  const shown = rollouts.filter(rollout => rollout.at >= axis.from - sampleInterval);
  return shown.map((rollout, i) => {
    const left = across(axis, rollout.at);
    const crowded = i + 1 < shown.length && across(axis, shown[i + 1].at) - left < 5;
    return h('span.rollout', {style: `left:${left}%`, title: `Revision ${rollout.revision}, at ${clock(rollout.at, axis.step)}`},
      !crowded && h('b', {}, `r${rollout.revision}`));
  });
}

// plot draws some lines of a series, and reads them out at the cursor, or else as they are now.
export function plot({title, shown, format, inBytes, empty}, series, frame, cursor) {
  const points = series.points ?? [];
  const most = highest(points, shown);
  if (most === 0) {
    return h('figure.card.plot', {'data-key': title}, h('figcaption', {}, h('h3', {}, title)), h('p.empty', {}, empty));
  }
  const axis = timeAxis(frame, points);
  const top = roundUp(most * 1.05, inBytes);
  const chosen = cursor === null ? null : points[nearest(points, cursor)];
  const read = line => line.of(chosen ?? series.now ?? {});
  const readings = shown.map(line => [line, read(line) === undefined ? 'none' : format(read(line))]);
  const moment = chosen ? clock(chosen.at, axis.step) : inBytes ? 'now' : 'last minute or two';
  return h('figure.card.plot', {'data-key': title},
    h('figcaption', {}, h('h3', {}, title), h('span.moment', {}, moment)),
    h('p.readings', {}, readings.map(([line, text]) =>
      h(`span.reading.${line.colour}`, {}, h('strong', {}, text), shown.length > 1 && line.name))),
    h('div.canvas', {
      tabindex: 0, role: 'slider', 'aria-label': `${title} over time`, 'data-from': axis.from, 'data-to': axis.to,
      'aria-valuemin': axis.from, 'aria-valuemax': axis.to, 'aria-valuenow': chosen?.at ?? axis.to,
      'aria-valuetext': `${moment}: ${readings.map(([line, text]) => `${line.name} ${text}`).join(', ')}`,
    },
    drawing(axis, points, shown, top),
    h('span.top', {}, format(top)),
    rolloutMarks(axis, series.rollouts ?? []),
    chosen && h('i.cursor', {style: `left:${across(axis, middle(axis, chosen))}%`})),
    h('p.times', {}, [axis.from, (axis.from + axis.to) / 2, axis.to].map(at => h('span', {}, clock(at, axis.step)))));
}

// meter shows how much of something is used.
export function meter(name, used, of, format) {
  const share = Math.min(used / of, 1);
  return h('div.meter', {},
    h('span', {}, name), h('span.figure', {}, format(used), h('span.faint', {}, ` of ${format(of)}`)),
    h('span.track', {role: 'meter', 'aria-label': name, 'aria-valuenow': Math.round(share * 100)},
      h(`span.${share >= 0.9 ? 'bad' : 'sea'}`, {style: `width:${share * 100}%`})));
}
