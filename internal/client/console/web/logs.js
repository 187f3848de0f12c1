import {h} from './dom.js';

const maxLines = 1000;
const retryDelay = 5000;

let following = null; // {panel, stop}

// followLogs keeps a panel filled from what open returns, and stops filling any other. With no panel it only stops.
export function followLogs(panel, open) {
  if (following?.panel === panel) return;
  following?.stop.abort();
  following = panel && {panel, stop: new AbortController()};
  if (panel) keepFilling(panel, open, following.stop.signal);
}

async function keepFilling(panel, open, signal) {
  while (!signal.aborted) {
    try {
      const answer = await open(signal);
      panel.replaceChildren();
      await fill(panel, answer.body.pipeThrough(new TextDecoderStream()).getReader());
    } catch (error) {
      if (!signal.aborted) add(panel, [h('p.alarm', {}, `The logs cannot be followed, and will be tried again: ${error.message}`)]);
    }
    await new Promise(resolve => setTimeout(resolve, retryDelay));
  }
}

async function fill(panel, reader) {
  for (let rest = ''; ;) {
    const {value, done} = await reader.read();
    if (done) return;
    const texts = (rest + value).split('\n');
    rest = texts.pop();
    add(panel, texts.slice(-maxLines).map(text => row(JSON.parse(text))));
  }
}

function row(line) {
  if (line.failure) return h('p.alarm', {}, line.text);
  const time = new Date(line.time);
  const today = time.toDateString() === new Date().toDateString();
  const day = today ? '' : time.toLocaleDateString('en', {month: 'short', day: 'numeric'}) + ' ';
  return h('p', {},
    h('time', {datetime: line.time, title: line.time}, day + time.toLocaleTimeString('en', {hourCycle: 'h23'})),
    h('span.pod', {title: `container ${line.container}`}, line.pod), h('span.text', {}, line.text));
}

// add says a failure once, and stays at the end of the log, unless the reader has scrolled away from it.
function add(panel, rows) {
  const atEnd = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 30;
  panel.append(...rows.filter(row => !row.matches('.alarm') || row.textContent !== panel.lastChild?.textContent));
  while (panel.childElementCount > maxLines) panel.firstChild.remove();
  if (atEnd) panel.scrollTop = panel.scrollHeight;
}
