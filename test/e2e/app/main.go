// App is the program in the end-to-end tests' images. Its first argument picks
// what it does. It handles no signal, so SIGTERM ends it at once.
package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
)

func main() {
	if len(os.Args) < 2 {
		os.Args = append(os.Args, "serve")
	}
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(command string, args []string) error {
	switch command {
	case "serve":
		return serve()
	case "ledger":
		return ledger(args[0], args[1])
	case "churn":
		return churn(args)
	case "answer":
		return answerWith(args)
	case "mirror":
		return mirror()
	case "webhook":
		return refuseAll()
	case "get":
		answer, err := get(args[0], nil, "")
		fmt.Println(answer)
		return err
	case "dial":
		fmt.Println(dial(args[0]))
	case "sleep":
		time.Sleep(time.Hour)
	case "echo":
		fmt.Println(strings.Join(args, " "))
	case "cat":
		return cat(args)
	case "exit":
		code, err := strconv.Atoi(args[0])
		if err != nil {
			return err
		}
		os.Exit(code)
	default:
		return runNode(command, args)
	}
	return nil
}

func cat(files []string) error {
	if len(files) == 0 {
		_, err := io.Copy(os.Stdout, os.Stdin)
		return err
	}
	for _, name := range files {
		data, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		fmt.Print(string(data))
	}
	return nil
}
