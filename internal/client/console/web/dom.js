// Pages are built from elements and text nodes, and never from markup.

const svgTags = new Set(['svg', 'path']);

// h makes an element. Its name may carry classes, as in 'p.note'. Children that are false, null or undefined are left out.
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split('.');
  const element = svgTags.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (present(value)) set(element, key, value);
  }
  element.append(...children.flat(Infinity).filter(present));
  return element;
}

const present = value => value !== false && value !== null && value !== undefined;

function set(element, key, value) {
  if (key === 'style') element.style.cssText = value; // The policy forbids the attribute.
  else element.setAttribute(key, value);
}

// update makes an element's children like some new ones. It keeps the nodes that it can,
// so that a refresh takes away no focus, selection or scroll position.
export function update(parent, wanted) {
  const keyOf = node => node.nodeName + (node.dataset?.key ?? '');
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
    spare.get(keyOf(node)).push(node);
  }
  const kept = wanted.map(node => spare.get(keyOf(node))?.shift());
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, i) => {
    if (kept[i]) imitate(kept[i], node);
    const next = kept[i] ?? node;
    if (parent.childNodes[i] !== next) parent.insertBefore(next, parent.childNodes[i] ?? null);
  });
}

function imitate(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return;
  }
  if ('own' in old.dataset) return; // Other code fills it.
  for (const {name} of [...old.attributes]) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const {name, value} of wanted.attributes) {
    if (old.getAttribute(name) !== value) set(old, name, value);
  }
  update(old, [...wanted.childNodes]);
}
