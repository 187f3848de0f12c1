// Package parity sends the same requests to Wherry and to upstream Kubernetes,
// and compares the answers: the resulting object, or the status code and the
// path and type of each cause.
//
// The requests come from the manifests in testdata. Each object is created, and
// each of its fields is corrupted in turn, in a create and in an update. A
// document that holds a `patch`, and perhaps a `subresource`, is a strategic
// merge patch to the object before it, and is corrupted in the same way. For a
// custom resource it is a plain merge patch. Each version that a definition serves is
// also tried with an object that is made from its schema.
//
// Plain `go test` holds Wherry to the verdicts that upstream last gave, which
// are in testdata/*.golden, for one corruption of each field. `make parity`
// asks upstream itself, tries every corruption, adds the manifests in the folder
// $WHERRY_MANIFESTS, and rewrites the golden files.
//
// TestSequences sends seeded sequences of every write verb and option to one object, and
// compares each reply and the watch events that follow it. The subjects in
// testdata/sequences get many sequences, and the first manifest of every other kind a few.
//
// TestMutatingPolicies gives both sides the policies in testdata/mutating, and compares what becomes of writes.
//
// TestAggregatedAPIs puts one extension server, on loopback, behind both sides, and compares conditions, discovery and what is passed on.
//
// The scenarios in testdata/scenarios run real kubectl against the controllers, and
// hold what it prints, and the sets, revisions and conditions that result, to
// what upstream's gave.
package parity
