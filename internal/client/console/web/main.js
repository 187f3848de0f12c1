// The page is a function of view. Whatever changes that calls render.
import {application} from './application.js';
import {h, update} from './dom.js';
import {clock} from './format.js';
import {followLogs} from './logs.js';
import {overview} from './overview.js';
import {command} from './parts.js';
import {nearest} from './plots.js';

const refreshDelay = 3000;
const spans = {'15m': '15 min', '1h': 'Hour', '24h': 'Day', '168h': 'Week'};

const view = {
  subject: null, // the application whose page it is; null for the overview
  span: sessionStorage.span ?? '1h',
  found: null, foundAt: null, error: null,
  server: '', flags: '', filter: '', copied: '',
  cursor: null, // the time that the plots are read at; null for now
};

async function ask(path, parameters, signal) {
  const headers = {Authorization: `Bearer ${localStorage.token}`};
  const answer = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, {headers, signal}).catch(() => {
    throw new Error('wherry console is no longer running.');
  });
  if (!answer.ok) throw Object.assign(new Error(await answer.text()), {status: answer.status});
  return answer;
}

let refreshing = new AbortController();

// refresh reads the cluster now, and again for as long as the page can be seen.
async function refresh() {
  refreshing.abort();
  const {signal} = refreshing = new AbortController();
  while (!signal.aborted) {
    try {
      const answer = await (await ask(view.subject ? 'application' : 'status', {...view.subject, span: view.span}, signal)).json();
      if (signal.aborted) return;
      Object.assign(view, answer, {foundAt: new Date(), error: null});
    } catch (error) {
      if (signal.aborted) return;
      view.error = error;
      if (error.status < 500) view.found = null;
    }
    render();
    await new Promise(resolve => setTimeout(resolve, refreshDelay));
    if (document.hidden) return;
  }
}

let arrived = false; // the next page that is drawn takes the focus

function route() {
  const token = location.hash.match(/^#token=(\w+)/);
  if (token) {
    localStorage.token = token[1];
    history.replaceState(null, '', '#/');
  }
  const [, namespace, kind, name] = location.hash.split('/');
  Object.assign(view, {subject: name ? {namespace, kind, name} : null, found: null, error: null, cursor: null});
  document.title = name ? `${name} · Wherry` : 'Wherry';
  arrived = true;
  scrollTo(0, 0);
  render();
  refresh();
}

function render() {
  const page = view.subject ? application : overview;
  const content = view.found ? page(view.found, view) : view.error ? failure(view.error) : h('p.empty', {}, 'Reading the cluster…');
  const stale = view.found && view.error && h('p.stale', {role: 'alert', 'data-key': 'stale'},
    h('strong', {}, `This page is as it was at ${clock(view.foundAt / 1000, 1)}: `), view.error.message);
  update(document.getElementById('page'), [header(), h(`main.${stale ? 'old' : ''}`, {'data-key': location.hash}, stale, content)]);
  followLogs(document.hidden ? null : document.getElementById('logs'), signal => ask('logs', view.subject, signal));
  if (arrived && document.querySelector('h1')) {
    arrived = false;
    document.querySelector('h1').focus({preventScroll: true});
  }
}

function header() {
  return h('header', {},
    h('a.brand', {href: '#/'}, h('img', {src: 'icon.svg', alt: ''}), 'Wherry'),
    view.subject && h('span.crumb', {}, view.subject.namespace, ' / ', view.subject.name),
    h('span.server', {'data-key': 'server'}, view.server.replace('https://', '')),
    view.found?.history && h('div.spans', {role: 'group', 'aria-label': 'How far back'}, Object.entries(spans).map(([span, name]) =>
      h('button', {type: 'button', 'data-span': span, 'aria-pressed': String(span === view.span)}, name))));
}

function failure(error) {
  const titles = {400: 'There is no such page', 401: 'This page needs its token', 403: 'You may not see this', 404: 'This is not in the cluster'};
  return h('div.card.empty.failure', {role: 'alert'},
    h('h1', {tabindex: -1}, titles[error.status] ?? 'The cluster cannot be read'),
    h('p', {}, error.message),
    (error.status === 401 || !error.status) && command('wherry console', view),
    view.subject && error.status !== 401 && h('a', {href: '#/'}, 'Back to the overview'));
}

function change(fields) {
  Object.assign(view, fields);
  render();
}

function moveCursor(key) {
  const points = view.found.application.points;
  const now = view.cursor === null ? points.length : nearest(points, view.cursor);
  const next = {ArrowLeft: Math.max(now - 1, 0), ArrowRight: now + 1, Home: 0, End: points.length}[key];
  if (next !== undefined) change({cursor: points[next]?.at ?? null});
  return next !== undefined;
}

function moveAmongApplications(by) {
  const links = [...document.querySelectorAll('a.name')];
  links[Math.max(links.indexOf(document.activeElement) + by, 0)]?.focus();
}

// press reports whether a key meant something.
function press({key, target}) {
  if (target.matches('.canvas') && moveCursor(key)) return true;
  if (target.id === 'filter') {
    if (key === 'ArrowDown' || key === 'Enter') moveAmongApplications(1);
    return key === 'ArrowDown' || key === 'Enter';
  }
  const actions = view.subject ? {Escape: () => { location.hash = '#/'; }} : {
    '/': () => document.getElementById('filter')?.focus(), j: () => moveAmongApplications(1), k: () => moveAmongApplications(-1),
  };
  actions[key]?.();
  return key in actions;
}

addEventListener('keydown', event => {
  if (!event.ctrlKey && !event.metaKey && !event.altKey && press(event)) event.preventDefault();
});
addEventListener('click', async ({target}) => {
  const {span, copy} = target.dataset;
  if (span) {
    sessionStorage.span = span;
    change({span, cursor: null});
    refresh();
  } else if (copy) {
    await navigator.clipboard.writeText(copy);
    change({copied: copy});
    setTimeout(() => change({copied: ''}), 1500);
  }
});
addEventListener('pointermove', event => {
  const canvas = event.target.closest?.('.canvas');
  if (canvas) {
    const box = canvas.getBoundingClientRect();
    const [from, to] = [Number(canvas.dataset.from), Number(canvas.dataset.to)];
    change({cursor: from + (to - from) * (event.clientX - box.left) / box.width - view.found.history.step / 2});
  } else if (view.cursor !== null) {
    change({cursor: null});
  }
});
addEventListener('input', ({target}) => change({filter: target.value}));
addEventListener('hashchange', route);
document.addEventListener('visibilitychange', () => document.hidden ? render() : refresh());
route();
