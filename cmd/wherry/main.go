// Command wherry is Kubernetes in one small binary.
package main

import (
	"os"

	"github.com/wherry-k8s/wherry/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args)) }
