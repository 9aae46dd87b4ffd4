// Checks what `gpuwitness report` exports, with Go's own note, tlog and ed25519 packages, and prints what is proven.
//
// Usage: exports KEY < FILE
package main

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func require(holds bool, what string) {
	if !holds {
		log.Fatal("wrong ", what)
	}
}

func proven(key, proof string) []byte {
	head, checkpoint, _ := strings.Cut(proof, "\n\n")
	signed := must(note.Open([]byte(checkpoint), note.VerifierList(must(note.NewVerifier(key)))))
	tree, lines := strings.Split(signed.Text, "\n"), strings.Split(head, "\n")
	require(lines[0] == "c2sp.org/tlog-proof@v1", "format")
	extra := must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra ")))
	index := must(strconv.ParseInt(strings.TrimPrefix(lines[2], "index "), 10, 64))
	var path tlog.RecordProof
	for _, line := range lines[3:] {
		path = append(path, must(tlog.ParseHash(line)))
	}
	entries := bytes.Split(extra, []byte("\n"))
	require(len(entries) == 3 && len(entries[2]) == 0, "extra")
	opening := tlog.RecordHash(entries[0])
	require(tree[0] == fmt.Sprintf("gpuwitness/1/%x", opening[:]), "opening")
	size, root := must(strconv.ParseInt(tree[1], 10, 64)), must(tlog.ParseHash(tree[2]))
	require(tlog.CheckRecord(path, size, root, index, tlog.RecordHash(entries[1])) == nil, "claim")
	return extra
}

func attested(key string, data []byte) []byte {
	var envelope struct {
		PayloadType string
		Payload     []byte
		Signatures  []struct{ Sig []byte }
	}
	require(json.Unmarshal(data, &envelope) == nil, "JSON")
	kind, body := envelope.PayloadType, envelope.Payload
	require(kind == "application/vnd.in-toto+json", "payload type")
	public := must(base64.StdEncoding.DecodeString(strings.SplitN(key, "+", 3)[2]))[1:]
	signed := fmt.Sprintf("DSSEv1 %d %s %d %s", len(kind), kind, len(body), body)
	require(ed25519.Verify(public, []byte(signed), envelope.Signatures[0].Sig), "signature")
	return body
}

func main() {
	data := must(io.ReadAll(os.Stdin))
	if bytes.HasPrefix(data, []byte("{")) {
		os.Stdout.Write(attested(os.Args[1], data))
	} else {
		os.Stdout.Write(proven(os.Args[1], string(data)))
	}
}
