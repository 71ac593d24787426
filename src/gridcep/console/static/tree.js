// Lays a network out as a tree from its root: hops run to the right, and each leaf has a row.

// Up to this many nodes a parent stands midway between its children. In a larger network the trunk
// runs straight, as in a one-line diagram.
export const SMALL = 60;
// There, a dead end with nothing on it gets only this much of a row.
const BARE_ROW = 0.3;

/** Gives each node its `index`, `column`, `row` and the rows of its `leaves`, and says how many columns and rows there are. */
export function layOut(nodes) {
  const children = nodes.map(() => []);
  const order = [nodes.findIndex((node) => node.parent === null)];
  nodes.forEach((node, index) => children[node.parent]?.push(index));
  for (const index of order) order.push(...children[index]);

  const leaves = nodes.map(() => 0);
  for (const index of order.toReversed()) {
    const isBare = nodes.length > SMALL && !nodes[index].units.length;
    leaves[index] = children[index].reduce((sum, child) => sum + leaves[child], 0) || (isBare ? BARE_ROW : 1);
  }
  Object.assign(nodes[order[0]], { column: 0, row: 0 });
  nodes.forEach((node, index) => Object.assign(node, { index, leaves: leaves[index] }));
  const height = heights(order, children);
  for (const index of order) {
    let { row } = nodes[index];
    // The longest branch goes straight on, and the shorter ones cannot cross it.
    if (nodes.length > SMALL) children[index].sort((a, b) => height[b] - height[a]);
    for (const child of children[index]) {
      Object.assign(nodes[child], { column: nodes[index].column + 1, row });
      row += leaves[child];
    }
  }
  if (nodes.length <= SMALL) for (const index of order) nodes[index].row += (leaves[index] - 1) / 2;
  return { columns: height[order[0]] + 1, rows: leaves[order[0]] };
}

function heights(order, children) {
  const height = [];
  for (const index of order.toReversed())
    height[index] = Math.max(0, ...children[index].map((child) => height[child] + 1));
  return height;
}
