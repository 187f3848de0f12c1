// Package e2e tests the wherry binary as its users run it: with real kubectl,
// and real containers under runc.
//
// The tests need root, and kubectl in the repository's bin directory. They run
// in private namespaces with no route out, one at a time, since a machine has
// room for one node. Their images hold the program in the app directory.
package e2e
