from tests.compatibility.making import main

if __name__ == "__main__":
    main()
