from modflow.cli.main import main

raise SystemExit(main())
