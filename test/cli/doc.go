// Package cli tests the client commands against a cluster: Wherry's, or with
// -upstream that of the binaries in $WHERRY_UPSTREAM.
package cli
