package main

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/term"
)

// runNode has the commands with which the node's tests look at a container from inside.
func runNode(command string, args []string) error {
	switch command {
	case "do": // each argument is a command line
		for _, line := range args {
			if words := strings.Fields(line); words[0] == "try" {
				fmt.Println(run(words[1], words[2:]))
			} else if err := run(words[0], words[1:]); err != nil {
				return err
			}
		}
	case "env":
		for _, name := range args {
			fmt.Printf("%s=%s\n", name, os.Getenv(name))
		}
	case "id":
		groups, err := os.Getgroups()
		fmt.Println(os.Getuid(), os.Getgid(), groups)
		return err
	case "where":
		host, _ := os.Hostname()
		dir, err := os.Getwd()
		fmt.Println(host, dir)
		return err
	case "status": // fields of /proc/self/status
		data, err := os.ReadFile("/proc/self/status")
		for line := range strings.Lines(string(data)) {
			if name, value, _ := strings.Cut(line, ":"); slices.Contains(args, name) {
				fmt.Println(name, strings.TrimSpace(value))
			}
		}
		return err
	case "count": // up to a number, with milliseconds between lines of some width
		out := bufio.NewWriter(os.Stdout)
		for i := 1; i <= number(args[0]); i++ {
			fmt.Fprintf(out, "%0*d\n", number(args[2]), i)
			if pause := number(args[1]); pause > 0 {
				_ = out.Flush()
				time.Sleep(time.Duration(pause) * time.Millisecond)
			}
		}
		return out.Flush()
	case "fill": // mebibytes of memory
		held = slices.Repeat([]byte{1}, number(args[0])<<20)
	case "leak": // mebibytes of memory, with milliseconds between them
		for range number(args[0]) {
			leaked = append(leaked, slices.Repeat([]byte{1}, 1<<20))
			time.Sleep(time.Duration(number(args[1])) * time.Millisecond)
		}
	case "fork": // up to a number of processes, which are left as zombies
		for range number(args[0]) {
			if _, err := syscall.ForkExec("/app", []string{"/app", "exit", "0"}, nil); err != nil {
				return err
			}
		}
	case "spin":
		for began := time.Now(); time.Since(began) < time.Minute; {
		}
	case "trap": // SIGTERM, and SIGUSR1, for a later "signalled"
		signal.Notify(signals, syscall.SIGTERM, syscall.Signal(10))
	case "signalled":
		fmt.Println(<-signals)
	case "size": // of the terminal, once it has a width
		width, height, err := term.GetSize(0)
		for ; err == nil && width != number(args[0]); width, height, err = term.GetSize(0) {
			time.Sleep(20 * time.Millisecond)
		}
		fmt.Println(width, height)
		return err
	case "repeat": // a command line, as a shell's loop does, with a line in a file before each turn
		return repeat(args[0], args[1:])
	case "zombies":
		stats, err := filepath.Glob("/proc/[0-9]*/stat")
		fmt.Println(len(slices.DeleteFunc(stats, func(path string) bool {
			stat, _ := os.ReadFile(path)
			return !strings.Contains(string(stat), ") Z ")
		})))
		return err
	case "health":
		return serveHealth(args[0])
	default:
		return runFiles(command, args)
	}
	return nil
}

var (
	held    []byte //nolint:unused // holding it is what uses the memory
	leaked  [][]byte
	signals = make(chan os.Signal, 1)
)

// A shell has one thread, and so the work is kept on the first.
func init() { runtime.LockOSThread() }

func repeat(file string, command []string) error {
	for range 100 {
		if err := run("append", []string{file, "turn"}); err != nil {
			return err
		}
		_ = exec.Command("/app", command...).Run()
	}
	return nil
}

func number(text string) int {
	n, _ := strconv.Atoi(text)
	return n
}

func runFiles(command string, args []string) error {
	switch command {
	case "append":
		f, err := os.OpenFile(args[0], os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
		if err != nil {
			return err
		}
		_, err = fmt.Fprintln(f, strings.Join(args[1:], " "))
		return errors.Join(err, f.Close())
	case "grow": // a file by mebibytes, with milliseconds between them
		return grow(args[0], number(args[1]), time.Duration(number(args[2]))*time.Millisecond)
	case "again": // fails the first time
		_, err := os.Stat(args[0])
		return errors.Join(err, os.WriteFile(args[0], nil, 0o644))
	case "rm":
		return os.Remove(args[0])
	case "link":
		return os.Symlink(args[0], args[1])
	case "readlink":
		target, err := os.Readlink(args[0])
		fmt.Println(target)
		return err
	case "await":
		for _, err := os.Stat(args[0]); err != nil; _, err = os.Stat(args[0]) {
			time.Sleep(20 * time.Millisecond)
		}
	case "ls":
		names, err := filepath.Glob(args[0])
		fmt.Println(strings.Join(names, " "))
		return err
	case "tails": // the last line of each file that matches a pattern
		names, err := filepath.Glob(args[0])
		for _, name := range names {
			data, err := os.ReadFile(name)
			lines := strings.Split(strings.TrimSpace(string(data)), "\n")
			fmt.Println(name, lines[len(lines)-1], err)
		}
		return err
	case "mode":
		info, err := os.Stat(args[0])
		if err == nil {
			fmt.Println(info.Mode())
		}
		return err
	case "mount": // the type of the file system at a mount point
		data, err := os.ReadFile("/proc/self/mounts")
		for line := range strings.Lines(string(data)) {
			if fields := strings.Fields(line); fields[1] == args[0] {
				fmt.Println(fields[2])
			}
		}
		return err
	case "cf", "-xmf": // what kubectl cp asks of tar
		return archive(command, args[len(args)-1])
	default:
		return fmt.Errorf("no command %q", command)
	}
	return nil
}

// grow goes on when the disk is full, as a careless program does.
func grow(path string, mebibytes int, pause time.Duration) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	block := make([]byte, 1<<20)
	for range mebibytes {
		_, _ = f.Write(block)
		time.Sleep(pause)
	}
	return f.Close()
}

// archive sends one file, or receives one into a directory.
func archive(command, path string) error {
	if command == "cf" {
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		out := tar.NewWriter(os.Stdout)
		err = out.WriteHeader(&tar.Header{Name: path[1:], Mode: 0o644, Size: int64(len(data))})
		_, _ = out.Write(data)
		return errors.Join(err, out.Close())
	}
	in := tar.NewReader(os.Stdin)
	header, err := in.Next()
	if err != nil {
		return err
	}
	data, err := io.ReadAll(in)
	return errors.Join(err, os.WriteFile(filepath.Join(path, header.Name), data, 0o644))
}

// serveHealth answers HTTP and gRPC health checks on port 9000, and is well while a file exists.
func serveHealth(file string) error {
	server := &http.Server{Addr: ":9000", Protocols: &http.Protocols{}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, ill := os.Stat(file)
		if r.URL.Path == "/grpc.health.v1.Health/Check" {
			status := byte(1)
			if ill != nil {
				status = 2
			}
			w.Header().Set("Content-Type", "application/grpc")
			_, _ = w.Write([]byte{0, 0, 0, 0, 2, 8, status})
			_ = http.NewResponseController(w).Flush()
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		} else if r.URL.Path == "/hook" {
			fmt.Println("hook", r.Header.Get("X-Hook"))
		} else if ill != nil {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	return server.ListenAndServe()
}
