// Command build generates the headers that the CUDA sources share with Go, and compiles the sources into the
// archives that internal/kernels embeds. It rebuilds only the images whose sources or flags changed.
//
// With -check it writes nothing: it fails if a header or an image is stale, and compiles a sample to see that
// the committed bytes are what the sources give.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"log"
	"os/exec"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
)

const (
	modulePath = "github.com/moe/moe"
	regenerate = "go generate ./internal/kernels"
)

func main() {
	log.SetFlags(0)
	check := flag.Bool("check", false, "verify the headers and images instead of rebuilding them")
	only := flag.String("only", "*", "rebuild only the images that match one of these patterns, such as 'q4_k.hopper,rows.*'; the others stay stale")
	flag.Parse()
	folder, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", modulePath).Output()
	if err != nil {
		log.Fatalf("finding the module: %v", err)
	}
	if root := strings.TrimSpace(string(folder)); *check {
		err = verify(root)
	} else {
		err = rebuild(root, strings.Split(*only, ","))
	}
	if err != nil {
		log.Fatal(err)
	}
}

// rebuild builds the stale images whose names match any of the patterns. If one fails, the others are still saved.
func rebuild(root string, patterns []string) error {
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("-only %s: %w", pattern, err)
		}
	}
	if err := writeHeaders(root); err != nil {
		return err
	}
	s, err := openStore(root)
	if err != nil {
		return err
	}
	outdated, err := s.stale()
	if err != nil {
		return err
	}
	var group errgroup.Group
	var storing sync.Mutex
	group.SetLimit(runtime.NumCPU())
	for _, im := range outdated {
		if !slices.ContainsFunc(patterns, im.matches) {
			continue
		}
		group.Go(func() error {
			b, err := im.compile(root)
			if err != nil {
				return err
			}
			storing.Lock()
			defer storing.Unlock()
			s.images[im.String()] = b
			return nil
		})
	}
	err = group.Wait()
	return errors.Join(err, s.save())
}

func verify(root string) error {
	s, err := openStore(root)
	if err != nil {
		return err
	}
	if err := errors.Join(requireCurrentHeaders(root), s.requireCurrent()); err != nil {
		return err
	}
	for _, im := range images(root) {
		if module := im.module(); module != "bf16" && module != "q4_k" && module != "select" {
			continue
		}
		fresh, err := im.compile(root)
		if err != nil {
			return err
		}
		if !bytes.Equal(fresh.fatbin, s.images[im.String()].fatbin) {
			return fmt.Errorf("%s is not what its sources give with this nvcc; the images are built with 12.9.86", im)
		}
	}
	return nil
}
