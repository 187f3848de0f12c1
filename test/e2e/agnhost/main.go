// Agnhost stands in for the two programs in Cyclonus' image: /agnhost, which serves
// one port, and /worker, which probes a batch of ports and prints what it found.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"sync"
	"time"
)

// timeout is how long a look-up, and then a connection, has before it counts as blocked.
const timeout = time.Second

func main() {
	args := os.Args[1:]
	if args[0] == "serve-hostname" {
		args = args[1:]
	}
	flag.Bool("tcp", true, "")
	flag.Bool("http", false, "")
	udp, port, jobs := flag.Bool("udp", false, ""), flag.String("port", "", ""), flag.String("jobs", "", "")
	_ = flag.CommandLine.Parse(args) // It exits at an error.

	var err error
	switch {
	case *jobs != "":
		err = probeAll(*jobs)
	case *udp:
		err = serveUDP(":" + *port)
	default:
		err = serveTCP(":" + *port)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serveTCP(address string) error {
	l, err := net.Listen("tcp", address)
	for err == nil {
		var c net.Conn
		if c, err = l.Accept(); err == nil {
			_, _ = c.Write([]byte("hello"))
			_, _ = c.Read(make([]byte, 100))
			_ = c.Close()
		}
	}
	return err
}

func serveUDP(address string) error {
	c, err := net.ListenPacket("udp", address)
	for err == nil {
		var from net.Addr
		if _, from, err = c.ReadFrom(make([]byte, 100)); err == nil {
			_, _ = c.WriteTo([]byte("hello"), from)
		}
	}
	return err
}

type request struct {
	Key, Protocol, Host string
	Port                int
}

type result struct {
	Request request
	Error   string
}

func probeAll(jobs string) error {
	var batch struct{ Requests []request }
	if err := json.Unmarshal([]byte(jobs), &batch); err != nil {
		return err
	}
	results := make([]result, len(batch.Requests))
	var probes sync.WaitGroup
	for i, r := range batch.Requests {
		results[i].Request = r
		probes.Go(func() {
			if err := probe(r); err != nil {
				results[i].Error = err.Error()
			}
		})
	}
	probes.Wait()
	return json.NewEncoder(os.Stdout).Encode(results)
}

// probe succeeds if the server answers.
func probe(r request) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if net.ParseIP(r.Host) == nil {
		r.Host += "." // The name is whole, so the search list would only add questions.
	}
	addresses, err := net.DefaultResolver.LookupIP(ctx, "ip4", r.Host)
	if err != nil {
		return err
	}
	c, err := net.DialTimeout(strings.ToLower(r.Protocol), net.JoinHostPort(addresses[0].String(), fmt.Sprint(r.Port)), timeout)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	if _, err := c.Write([]byte("hello")); err != nil {
		return err
	}
	_ = c.SetDeadline(time.Now().Add(timeout))
	_, err = c.Read(make([]byte, 100))
	return err
}
