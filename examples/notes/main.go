// Notes is the application of the three-tier example. `notes web` serves a list
// of notes that `notes store` keeps in a file. Neither handles SIGTERM.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
)

const maxNote = 4096

func main() {
	switch strings.Join(os.Args[1:], " ") {
	case "web":
		http.Handle("/", handler(web))
	case "store":
		http.Handle("/", handler(store))
	default:
		log.Fatal("usage: notes web|store")
	}
	http.HandleFunc("/ready", func(http.ResponseWriter, *http.Request) {})
	log.Fatal(http.ListenAndServe(":8080", nil))
}

// A handler adds a note, unless it is empty, and returns the page to show.
type handler func(note string) (string, error)

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxNote))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	page, err := h(strings.Join(strings.Fields(string(body)), " "))
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, page)
}

func web(note string) (string, error) {
	req, err := http.NewRequest(http.MethodPost, os.Getenv("STORE_URL"), strings.NewReader(note))
	if err != nil {
		return "", err
	}
	req.Close = true // so that every request finds the store's current pod
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	notes, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("the store said: %s", notes)
	}
	return fmt.Sprintf("%s from %s\n%s", os.Getenv("VERSION"), os.Getenv("HOSTNAME"), notes), err
}

func store(note string) (string, error) {
	const file = "/data/notes"
	f, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return "", err
	}
	if note != "" {
		_, err = fmt.Fprintln(f, "-", note)
		err = errors.Join(err, f.Sync())
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return "", err
	}
	notes, err := os.ReadFile(file)
	return string(notes), err
}
