import {h} from './dom.js';
import {bytes, cores, number, objectName, pageOf, seconds, when} from './format.js';
import {address, badge, command, omitted, problem, section, table} from './parts.js';
import {lines, meter, plot} from './plots.js';

const noRequests = 'No request came through the ingress in this time.';
const noPods = 'No container was running when it was measured.';
const plots = [
  {title: 'Requests', shown: [lines.requests, lines.failures], format: n => `${number(n)}/s`, empty: noRequests},
  {title: 'Latency', shown: [lines.p95, lines.median], format: seconds, empty: noRequests},
  {title: 'Memory', shown: [lines.memory], format: bytes, inBytes: true, empty: noPods},
  {title: 'CPU', shown: [lines.cpu], format: cores, empty: noPods},
];
const volumesPlot = {title: 'Volumes', shown: [lines.disk], format: bytes, inBytes: true, empty: 'They have not been measured yet.'};

export function application(detail, view) {
  const app = detail.application;
  const problems = (detail.problems ?? []).filter(p => !(detail.trial && p.reason === 'Canary'));
  return [
    h('div.title', {},
      h('h1', {tabindex: -1}, app.name, badge(app.state)),
      h('p.faint', {}, `${app.kind} in ${app.namespace}`, app.summary && `: ${app.summary}`),
      app.addresses && h('p.addresses', {}, app.addresses.map(address))),
    detail.trial && trial(detail.trial, app, view),
    problems.length > 0 && h('section.problems', {'data-key': 'problems', 'aria-label': 'Problems'}, problems.map(p => problem(p, view))),
    h('section.plots', {'data-key': 'plots', 'aria-label': 'Measurements'}, measurements(detail, view)),
    h('div.pair', {'data-key': 'pair'}, pods(detail.pods), detail.revisions && revisions(detail.revisions, app, view)),
    section('Logs', h('div.card.logs', {id: 'logs', 'data-own': '', 'data-key': pageOf(app), tabindex: 0, role: 'log', 'aria-live': 'off', 'aria-label': 'Logs'})),
    events(detail.events),
    omitted(detail.omitted),
  ];
}

function measurements({application: app, history, volumes}, view) {
  const sizes = volumes && h('section.card.panel', {'data-key': 'sizes'}, h('h3', {}, 'PersistentVolumeClaims'), volumes.map(v =>
    v.used === undefined ? h('p', {}, `${v.name}: ${bytes(v.size)}, not measured`) : meter(v.name, v.used, v.size, bytes)));
  if (!history) {
    const now = app.now ? ` It now uses ${bytes(app.now.memory ?? 0)} and ${cores(app.now.cpu ?? 0)}.` : '';
    return [h('p.card.empty.wide', {}, `There is no history of measurements to show.${now}`), sizes];
  }
  const served = app.addresses?.some(text => text.startsWith('http')) || app.points?.some(point => point.requests);
  const wanted = [...plots.slice(served ? 0 : 2), ...volumes ? [volumesPlot] : []];
  return [wanted.map(kind => plot(kind, app, history, view.cursor)), sizes];
}

const commandFor = (verb, app) => `wherry ${verb} ${objectName(app)} -n ${app.namespace}`;

function trial(t, app, view) {
  return h('article.card.problem.sand.trial', {'data-key': 'trial'},
    h('h3', {}, `Canary: revision ${t.revision} against revision ${t.stable}`),
    h('div.split', {role: 'img', 'aria-label': `Revision ${t.revision} has ${t.share}% of the traffic`},
      h('span.sand', {style: `flex-grow:${t.share}`}, `${t.share}%`), h('span.sea', {style: `flex-grow:${100 - t.share}`}, `${100 - t.share}%`)),
    h('ul', {}, (t.lines ?? []).map(line => h('li', {}, line))),
    h('div.commands', {}, command(commandFor('promote', app), view), command(commandFor('rollback', app), view)));
}

function pods(all) {
  return section('Pods', !all ? h('p.card.empty', {}, 'It has no pod now.') : table('pods', ['Pod', 'State', 'Restarts', 'Created'], all.map(pod => [
    pod.name,
    [h('code', {}, pod.name), h('span.under', {}, [pod.revision && `revision ${pod.revision}`, pod.node && `on ${pod.node}`].filter(Boolean).join(' '))],
    badge(pod.state, pod.healthy ? undefined : 'bad'), String(pod.restarts), when(pod.created),
  ])));
}

function revisions(all, app, view) {
  const tones = {completed: 'good', failed: 'bad', incomplete: 'sand'};
  return section('Revisions',
    table('revisions', ['Revision', 'Images', 'Outcome', 'Created'], all.map(r => [
      r.revision,
      [h('strong', {}, r.revision), r.current && h('span.under', {}, 'current')],
      [h('code', {}, r.images.join(', ')), (r.failure || r.cause) && h('span.under', {}, r.failure || r.cause)],
      badge(r.outcome, tones[r.outcome] ?? 'idle'), when(r.created),
    ])),
    all.length > 1 && command(commandFor('rollback', app), view));
}

function events(all) {
  return section('Events', !all ? h('p.card.empty', {}, 'None in the last hour.') : h('div.scroll', {tabindex: 0},
    table('events', ['Event', 'Message', 'When'], all.map((e, i) => [
      i,
      [h(`span.${e.warning ? 'alarm' : ''}`, {}, e.reason, e.count > 1 && ` ×${e.count}`), h('span.under', {}, e.object)],
      e.message, when(e.at),
    ]))));
}
