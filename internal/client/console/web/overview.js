import {h} from './dom.js';
import {bytes, count, number, pageOf, percent, seconds, when} from './format.js';
import {address, badge, command, errorShare, omitted, problem, section, table} from './parts.js';
import {lines, meter, sparkline} from './plots.js';

export function overview(status, view) {
  const problems = status.problems ?? [];
  const pages = new Set(status.applications.map(pageOf));
  return [
    h('div.title', {}, h('h1', {tabindex: -1}, headline(status, problems)), h('p.faint', {}, scope(status))),
    problems.length > 0 && h('section.problems', {'data-key': 'problems', 'aria-label': 'Problems'},
      problems.map(p => problem(p, view, {brief: true, linked: pages.has(pageOf(p))}))),
    applications(status, view),
    h('div.columns', {'data-key': 'upkeep'},
      (status.machines ?? []).map(m => machine(m, status.history)),
      ports(status.ports), certificates(status.certificates), backup(status.backup, view)),
    omitted(status.omitted),
  ];
}

const backupFailed = last => ['Failed', 'Partial'].includes(last?.outcome);

function headline(status, problems) {
  const wrong = problems.filter(p => !p.notice).length + (status.certificates ?? []).filter(c => c.soon).length + backupFailed(status.backup);
  if (wrong > 0) return `${count(wrong, 'thing')} ${wrong === 1 ? 'needs' : 'need'} attention`;
  if (status.omitted) return 'Nothing is wrong in what can be seen';
  return status.applications.length > 0 ? 'Nothing is failing' : 'Nothing is running yet';
}

function scope(status) {
  const where = status.namespace ? `in the namespace ${status.namespace}` : `on ${count(status.machines?.length ?? 0, 'node')}`;
  return `${count(status.applications.length, 'application')} ${where}`;
}

function applications(status, view) {
  if (status.applications.length === 0) {
    return section('Applications', h('div.card.empty', {},
      h('p', {}, 'Deploy a manifest or a compose file, and it will appear here.'), command('wherry deploy -f compose.yaml', view)));
  }
  const words = view.filter.toLowerCase().split(/\s+/);
  const matching = status.applications.filter(app =>
    words.every(word => [app.namespace, app.kind, app.name, app.state, ...app.addresses ?? []].join(' ').toLowerCase().includes(word)));
  const measured = status.applications.some(app => app.now || app.points);
  const columns = [
    ['Application', app => [h('a.name', {href: pageOf(app)}, app.name), h('span.under', {}, `${app.kind} in ${app.namespace}`)]],
    ['State', app => [badge(app.state), h('span.under', {}, readiness(app))]],
    status.history && ['Requests', app => trend(
      sparkline(status.history, app.points, [lines.requests, lines.failures]), app.now?.requests && `${number(app.now.requests)}/s`)],
    status.history && ['Errors', ({now}) => now?.requests ? h(`span.${errorShare(now) >= 0.01 ? 'alarm' : ''}`, {}, percent(errorShare(now))) : null],
    status.history && ['Latency, p95', ({now}) => now?.p95 && seconds(now.p95)],
    measured && ['Memory', app => trend(sparkline(status.history, app.points, [lines.memory]), app.now?.memory && bytes(app.now.memory))],
    ['Address', app => app.addresses && address(app.addresses[0])],
  ].filter(Boolean);
  return section('Applications',
    h('input', {id: 'filter', type: 'search', placeholder: 'Filter  ( / )', 'aria-label': 'Filter the applications', value: view.filter}),
    matching.length === 0
      ? h('p.card.empty', {}, `No application matches “${view.filter}”.`)
      : table('applications', columns.map(([heading]) => heading),
        matching.map(app => [pageOf(app), ...columns.map(([, cell]) => cell(app))])));
}

const trend = (spark, figure) => (spark || figure) ? h('span.trend', {}, spark, h('span', {}, figure)) : null;

function readiness(app) {
  return [app.pods && `${app.pods.ready}/${app.pods.desired} ready`, app.revision && `revision ${app.revision}`].filter(Boolean).join(', ');
}

const panel = (key, title, ...children) => h('section.card.panel', {'data-key': key}, h('h3', {}, title), children);

function machine(m, frame) {
  const {cpu = 0, memory, disk} = m.now ?? {};
  return panel(`node/${m.name}`, [m.name, badge(m.ready ? 'Ready' : 'NotReady')],
    !m.now && h('p.faint', {}, 'This node gives no measurements.'),
    m.now && meter('Cores', cpu, m.cpu, number),
    memory && meter('Memory', memory, m.memory, bytes),
    sparkline(frame, m.points, [lines.memory]),
    disk && meter('Disk', disk, m.disk, bytes));
}

const list = pairs => h('dl', {}, pairs.map(([term, description]) => h('div', {}, h('dt', {}, term), h('dd', {}, description))));

function ports(all = []) {
  return panel('ports', 'Open ports', all.length === 0
    ? h('p.faint', {}, 'None that is known here.')
    : list(all.map(port => [h('code', {}, port.number + (port.protocol === 'TCP' ? '' : `/${port.protocol}`)), port.holder])));
}

function certificates(all) {
  return all && panel('certificates', 'Certificates', list(all.map(c => [
    c.hosts?.join(', ') ?? c.secret,
    h(`span.${c.soon ? 'alarm' : ''}`, {}, `${new Date(c.expires) < Date.now() ? 'expired' : 'expires'} ${when(c.expires)}`),
  ])));
}

function backup(last, view) {
  if (!last) return null;
  const said = {Succeeded: 'Succeeded', Unfinished: 'Not finished. It began', Partial: 'Incomplete, from', Failed: 'Failed'}[last.outcome];
  const good = last.outcome === 'Succeeded';
  return panel('backup', 'Last backup',
    h(`p.${backupFailed(last) ? 'alarm' : ''}`, {}, said && last.started ? `${said} ${when(last.started)}.` : 'No full backup has been taken.'),
    !good && last.message && h('p.faint', {}, last.message),
    !good && last.lastSuccess && h('p.faint', {}, `The last to succeed was ${when(last.lastSuccess)}.`),
    !good && command('wherry backup --full FILE', view));
}
