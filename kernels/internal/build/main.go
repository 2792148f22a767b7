// Command build compiles the CUDA sources into the images that package kernels embeds.
//
// It rebuilds the images whose sources or flags changed, and records their hashes in the manifest.
// With -check it writes nothing: it fails if any image is stale, and compiles a sample to see that
// the committed bytes are what the sources give.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sync/errgroup"
)

func main() {
	log.SetFlags(0)
	check := flag.Bool("check", false, "verify the images instead of rebuilding them")
	flag.Parse()
	folder, err := exec.Command("go", "list", "-f", "{{.Dir}}", "github.com/moe/moe/kernels").Output()
	if err != nil {
		log.Fatalf("finding the kernels: %v", err)
	}
	run := rebuild
	if *check {
		run = verify
	}
	if err := run(strings.TrimSpace(string(folder))); err != nil {
		log.Fatal(err)
	}
}

func rebuild(root string) error {
	outdated, err := stale(root)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, im := range outdated {
		group.Go(func() error { return im.compile(root, im.path(root)) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return writeManifest(root)
}

func verify(root string) (err error) {
	if err := current(root); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "kernels")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	for _, im := range images() {
		if im.weights != "bf16" {
			continue
		}
		if err := im.compile(root, filepath.Join(scratch, im.name())); err != nil {
			return err
		}
		fresh, freshErr := os.ReadFile(filepath.Join(scratch, im.name()))
		committed, committedErr := os.ReadFile(im.path(root))
		if err := errors.Join(freshErr, committedErr); err != nil {
			return err
		}
		if !bytes.Equal(fresh, committed) {
			return fmt.Errorf("%s is not what its sources give with this nvcc; the images are built with 12.9.86", im.name())
		}
	}
	return nil
}

func (im image) compile(root, output string) error {
	log.Printf("compiling %s", im.name())
	nvcc := exec.Command("nvcc", append(im.arguments(), "-o", output)...)
	nvcc.Dir, nvcc.Stdout, nvcc.Stderr = filepath.Join(root, "src"), os.Stderr, os.Stderr
	if err := nvcc.Run(); err != nil {
		return fmt.Errorf("compiling %s: %w", im.name(), err)
	}
	return nil
}
